//! Other agents that do the job of one of our roles, known by their pods and by their chains.

use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_nft::probe::ChainName;

use super::report::Finding;
use super::{IS_LINUX, Roles};

struct Rival {
    name: &'static str,
    /// Any one of these marks its pods.
    labels: &'static [(&'static str, &'static str)],
    chain_prefixes: &'static [&'static str],
    table: Option<&'static str>,
    threat: Threat,
    mend: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Threat {
    Enforces,
    /// It has other jobs too, so only its chains show that it enforces.
    MayEnforce,
    /// The agent is made to start beside it, and take over.
    Predecessor,
    MayWriteSnat,
    HandsOutAddresses,
}

const RIVALS: [Rival; 7] = [
    Rival {
        name: "Azure NPM",
        // Its pod is the one that the agent stands by for.
        labels: &[],
        chain_prefixes: &["AZURE-NPM"],
        table: None,
        threat: Threat::Predecessor,
        mend: "to switch, remove NPM once the agent is ready; in enforce mode, the agent clears the rules that it leaves",
    },
    Rival {
        name: "Calico",
        labels: &[
            ("k8s-app", "calico-node"),
            ("k8s-app", "calico-node-windows"),
            ("k8s-app", "canal"),
        ],
        chain_prefixes: &["cali-"],
        table: Some("calico"),
        threat: Threat::Enforces,
        mend: "leave policy to Calico, or remove it and reboot the node to clear its rules",
    },
    Rival {
        name: "kube-router",
        labels: &[("k8s-app", "kube-router")],
        chain_prefixes: &["KUBE-ROUTER-FORWARD", "KUBE-NWPLCY-", "KUBE-POD-FW-"],
        table: None,
        threat: Threat::MayEnforce,
        mend: "run it with --run-firewall=false (k3s: --disable-network-policy), and reboot the node to clear its rules",
    },
    Rival {
        name: "kube-network-policies",
        labels: &[
            ("app", "kube-network-policies"),
            ("k8s-app", "kube-network-policies"),
        ],
        chain_prefixes: &[],
        table: Some("kube-network-policies"),
        threat: Threat::Enforces,
        mend: "leave policy to it, or remove it and run `nft delete table inet kube-network-policies`",
    },
    Rival {
        name: "Antrea",
        labels: &[("component", "antrea-agent")],
        chain_prefixes: &["ANTREA-"],
        table: None,
        threat: Threat::Enforces,
        mend: "leave policy to Antrea, whose switch carries pods' traffic past the agent's rules",
    },
    Rival {
        name: "Azure CNS",
        labels: &[("k8s-app", "azure-cns")],
        // Its chain is ours too.
        chain_prefixes: &[],
        table: None,
        threat: Threat::MayWriteSnat,
        mend: "set ProgramSNATIPTables to false in CNS's configuration, or leave snat out of --roles",
    },
    Rival {
        name: "Azure CNS",
        // Its pod is the one that the agent stands by for.
        labels: &[],
        chain_prefixes: &[],
        table: None,
        threat: Threat::HandsOutAddresses,
        mend: "to switch, remove CNS once the agent is ready",
    },
];

/// `pods` are the node's, or why they are not known.
pub fn judge(roles: Roles, pods: Result<&[Pod], &str>, chains: Option<&[ChainName]>) -> Vec<Finding> {
    let matters = |rival: &&Rival| match rival.threat {
        Threat::MayWriteSnat => roles.snat,
        Threat::HandsOutAddresses => roles.replaces_cns,
        Threat::Enforces | Threat::MayEnforce | Threat::Predecessor => roles.policy,
    };
    let judge = |rival: &Rival| rival.judge(pods.unwrap_or_default(), chains.unwrap_or_default());
    let findings: Vec<_> = RIVALS.iter().filter(matters).filter_map(judge).collect();
    if !findings.is_empty() {
        return findings;
    }
    vec![match (pods, chains) {
        (Ok(_), Some(_)) => Finding::ok("no rival agent has a pod or rules on this node"),
        (Ok(_), None) if roles.policy && IS_LINUX => {
            Finding::skipped("no rival agent has a pod on this node, but its rules were not read")
        }
        (Ok(_), None) => Finding::ok("no rival agent has a pod on this node"),
        (Err(why), Some(_)) if !roles.snat && !roles.replaces_cns => Finding::skipped(format!(
            "no rival agent has rules on this node, but its pods were not read: {why}"
        )),
        (Err(why), _) => Finding::skipped(format!("this node's pods were not read: {why}")),
    }]
}

impl Rival {
    fn judge(&self, pods: &[Pod], chains: &[ChainName]) -> Option<Finding> {
        let pod = pods
            .iter()
            .find(|pod| self.owns(pod))
            .map(|pod| format!("the pod {}", pod.name));
        let rules = chains.iter().find_map(|chain| self.sign_in(chain));
        let (is_failure, effect) = match (self.threat, rules.is_some()) {
            (Threat::Enforces, _) | (Threat::MayEnforce, true) => (true, "it enforces NetworkPolicy too"),
            (Threat::MayEnforce, false) => (false, "it may enforce NetworkPolicy too"),
            (Threat::Predecessor, _) => (false, "the agent stands by while NPM runs and enforces"),
            (Threat::MayWriteSnat, _) => (false, "it may write the same SNAT chain"),
            (Threat::HandsOutAddresses, _) => (false, "the ipam role stands by while it does"),
        };
        let signs = pod
            .into_iter()
            .chain(rules)
            .reduce(|pod, rules| format!("{pod} and {rules}"))?;
        Some(Finding::fault(
            is_failure,
            format!("{} has {signs} here, and {effect}", self.name),
            self.mend,
        ))
    }

    /// Any workload can take a label, but none of these works outside the node's network.
    fn owns(&self, pod: &Pod) -> bool {
        if self.threat == Threat::Predecessor {
            return pod.is_azure_npm();
        }
        if self.threat == Threat::HandsOutAddresses {
            return pod.is_azure_cns();
        }
        let is_labelled = self
            .labels
            .iter()
            .any(|(key, value)| pod.labels.get(key) == Some(value));
        is_labelled && pod.host_network && pod.lifecycle != Lifecycle::Finished
    }

    fn sign_in(&self, ChainName { table, chain }: &ChainName) -> Option<String> {
        if self.table == Some(table) {
            return Some(format!("the nftables table {table}"));
        }
        self.chain_prefixes
            .iter()
            .any(|prefix| chain.starts_with(prefix))
            .then(|| format!("the chain {chain}"))
    }
}
