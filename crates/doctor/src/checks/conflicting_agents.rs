//! Detects other agents that do the job of one of our roles, by their pods and by their chains.

use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_nft::probe::ChainName;

use crate::api::Unavailable;
use crate::options::Roles;
use crate::{Finding, IS_LINUX};

struct ConflictingAgent {
    name: &'static str,
    /// Any one of these marks its pods.
    labels: &'static [(&'static str, &'static str)],
    chain_prefixes: &'static [&'static str],
    table: Option<&'static str>,
    conflict: Conflict,
    fix: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Conflict {
    Enforces,
    /// It has other jobs too, so only its chains show that it enforces.
    MayEnforce,
    /// The agent stands by while Azure NPM runs, and then takes over.
    AzureNpm,
    MayWriteSnat,
    AssignsAddresses,
}

const CONFLICTING_AGENTS: [ConflictingAgent; 7] = [
    ConflictingAgent {
        name: "Azure NPM",
        // `Pod` recognises its pods, so that doctor and the agent agree.
        labels: &[],
        chain_prefixes: &["AZURE-NPM"],
        table: None,
        conflict: Conflict::AzureNpm,
        fix: "to switch, remove NPM once the agent is ready; in enforce mode, the agent clears the rules that it leaves",
    },
    ConflictingAgent {
        name: "Calico",
        labels: &[
            ("k8s-app", "calico-node"),
            ("k8s-app", "calico-node-windows"),
            ("k8s-app", "canal"),
        ],
        chain_prefixes: &["cali-"],
        table: Some("calico"),
        conflict: Conflict::Enforces,
        fix: "leave policy to Calico, or remove it and reboot the node to clear its rules",
    },
    ConflictingAgent {
        name: "kube-router",
        labels: &[("k8s-app", "kube-router")],
        chain_prefixes: &["KUBE-ROUTER-FORWARD", "KUBE-NWPLCY-", "KUBE-POD-FW-"],
        table: None,
        conflict: Conflict::MayEnforce,
        fix: "run it with --run-firewall=false (k3s: --disable-network-policy), and reboot the node to clear its rules",
    },
    ConflictingAgent {
        name: "kube-network-policies",
        labels: &[
            ("app", "kube-network-policies"),
            ("k8s-app", "kube-network-policies"),
        ],
        chain_prefixes: &[],
        table: Some("kube-network-policies"),
        conflict: Conflict::Enforces,
        fix: "leave policy to it, or remove it and run `nft delete table inet kube-network-policies`",
    },
    ConflictingAgent {
        name: "Antrea",
        labels: &[("component", "antrea-agent")],
        chain_prefixes: &["ANTREA-"],
        table: None,
        conflict: Conflict::Enforces,
        fix: "leave policy to Antrea, whose switch carries pods' traffic past the agent's rules",
    },
    ConflictingAgent {
        name: "Azure CNS",
        labels: &[("k8s-app", "azure-cns")],
        // The snat role uses the same chain, so the chain proves nothing.
        chain_prefixes: &[],
        table: None,
        conflict: Conflict::MayWriteSnat,
        fix: "set ProgramSNATIPTables to false in CNS's configuration, or leave snat out of --roles",
    },
    ConflictingAgent {
        name: "Azure CNS",
        // `Pod` recognises its pods, so that doctor and the agent agree.
        labels: &[],
        chain_prefixes: &[],
        table: None,
        conflict: Conflict::AssignsAddresses,
        fix: "to switch, remove CNS once the agent is ready",
    },
];

/// `pods` are the node's, or why they are not known.
pub fn check(
    roles: Roles,
    pods: Result<&[Pod], Unavailable<'_>>,
    chains: Option<&[ChainName]>,
) -> Vec<Finding> {
    let is_relevant = |agent: &&ConflictingAgent| match agent.conflict {
        Conflict::MayWriteSnat => roles.snat,
        Conflict::AssignsAddresses => roles.replaces_cns,
        Conflict::Enforces | Conflict::MayEnforce | Conflict::AzureNpm => roles.policy,
    };
    let detect =
        |agent: &ConflictingAgent| agent.detect(pods.unwrap_or_default(), chains.unwrap_or_default());
    let findings: Vec<_> = CONFLICTING_AGENTS
        .iter()
        .filter(is_relevant)
        .filter_map(detect)
        .collect();
    if !findings.is_empty() {
        return findings;
    }
    vec![match (pods, chains) {
        (Ok(_), Some(_)) => Finding::ok("no conflicting agent has a pod or rules on this node"),
        (Ok(_), None) if roles.policy && IS_LINUX => {
            Finding::skipped("no conflicting agent has a pod on this node, but its rules were not read")
        }
        (Ok(_), None) => Finding::ok("no conflicting agent has a pod on this node"),
        (Err(reason), Some(_)) if !roles.snat && !roles.replaces_cns => Finding::skipped(format!(
            "no conflicting agent has rules on this node, but its pods were not read: {reason}"
        )),
        (Err(reason), _) => Finding::skipped(format!("this node's pods were not read: {reason}")),
    }]
}

impl ConflictingAgent {
    fn detect(&self, pods: &[Pod], chains: &[ChainName]) -> Option<Finding> {
        let pod = pods
            .iter()
            .find(|pod| self.owns(pod))
            .map(|pod| format!("the pod {}", pod.name));
        let rules = chains.iter().find_map(|chain| self.evidence_in(chain));
        let (is_failure, effect) = match (self.conflict, rules.is_some()) {
            (Conflict::Enforces, _) | (Conflict::MayEnforce, true) => (true, "it enforces NetworkPolicy too"),
            (Conflict::MayEnforce, false) => (false, "it may enforce NetworkPolicy too"),
            (Conflict::AzureNpm, _) => (false, "the agent stands by while NPM runs and enforces"),
            (Conflict::MayWriteSnat, _) => (false, "it may write the same SNAT chain"),
            (Conflict::AssignsAddresses, _) => (false, "the ipam role stands by while it does"),
        };
        let evidence = pod
            .into_iter()
            .chain(rules)
            .reduce(|pod, rules| format!("{pod} and {rules}"))?;
        Some(Finding::fault(
            is_failure,
            format!("{} has {evidence} here, and {effect}", self.name),
            self.fix,
        ))
    }

    /// Any workload can carry a label, but these agents all need `hostNetwork`.
    fn owns(&self, pod: &Pod) -> bool {
        if self.conflict == Conflict::AzureNpm {
            return pod.is_azure_npm();
        }
        if self.conflict == Conflict::AssignsAddresses {
            return pod.is_azure_cns();
        }
        let is_labelled = self
            .labels
            .iter()
            .any(|(key, value)| pod.labels.get(key) == Some(value));
        is_labelled && pod.host_network && pod.lifecycle != Lifecycle::Finished
    }

    fn evidence_in(&self, ChainName { table, chain }: &ChainName) -> Option<String> {
        if self.table == Some(table) {
            return Some(format!("the nftables table {table}"));
        }
        self.chain_prefixes
            .iter()
            .any(|prefix| chain.starts_with(prefix))
            .then(|| format!("the chain {chain}"))
    }
}
