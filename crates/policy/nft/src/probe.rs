//! Probes whether the kernel could enforce policy. No probe changes anything.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::address::AddressSet;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{
    Action, DefaultAction, Endpoint, Filter, NodeLocalDns, NodePlan, PeerPort, PeerSet, PeerSetName, Peers,
    Profile, Rule, Tier, TierKind,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{ObjectName, Uid};

use crate::conntrack::Conntrack;
use crate::denials::DenialCounter;
use crate::kernel::Kernel;
use crate::loopback::{SetWriter, is_writable};
use crate::pod_network::PodNetwork;
pub use crate::pod_network::{Bypass, Interfaces};
use crate::ruleset::LEGACY_TERMINATED_MARK;
use crate::state::TableState;
use crate::{Error, Ruleset, diff};

/// A dry run has a table of its own, so that a fault in the agent's table does not affect it.
pub(crate) const SCRATCH_TABLE: &str = "fairlead_probe";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChainName {
    pub table: String,
    pub chain: String,
}

/// Has the kernel check, and then discard, a table such as the agent would write. Like the agent, it does
/// without counting and logging if it must, and then returns the kernel's error for those.
pub fn rules(allow_to_node: &Ports) -> Result<Option<Error>, Error> {
    try_sample(allow_to_node, |state| dry_run(&state))
}

pub fn conntrack() -> Result<(), Error> {
    Conntrack::open()?
        .flows(Some(LEGACY_TERMINATED_MARK), |_| false)
        .map(drop)
}

/// Lists the chains of every table, those of iptables-nft included.
pub fn chains() -> Result<Vec<ChainName>, Error> {
    Kernel::open()?.all_chains()
}

pub fn interfaces(pods: &[IpAddr]) -> Result<Interfaces, Error> {
    PodNetwork::open()?.scan(pods)
}

fn try_sample(
    allow_to_node: &Ports,
    load: impl Fn(TableState) -> Result<(), Error>,
) -> Result<Option<Error>, Error> {
    let plan = sample_plan();
    let whole = Ruleset::of(&plan, allow_to_node);
    let Err(logging_error) = load(with_loopback_rules(&whole)?) else {
        return Ok(None);
    };
    let counters = whole
        .chains
        .into_keys()
        .filter(|name| DenialCounter::of_chain(name).is_some())
        .collect();
    let unlogged = Ruleset::build(&plan, allow_to_node, &RetainedPeers::default(), &counters);
    load(with_loopback_rules(&unlogged)?)?;
    Ok(Some(logging_error))
}

fn with_loopback_rules(ruleset: &Ruleset) -> Result<TableState, Error> {
    let mut state = TableState::from(ruleset);
    let installed = TableState::default();
    let mut writer = SetWriter::new(&installed)?;
    writer.add_base_chain(&mut state);
    writer.add_set_rules(&mut state, &installed, is_writable);
    Ok(state)
}

fn dry_run(state: &TableState) -> Result<(), Error> {
    Kernel::open()?.dry_run(SCRATCH_TABLE, &diff::replacement(state))
}

/// Returns a plan with an enforced and an audited pod, and every kind of peer and port in both directions
/// and families.
fn sample_plan() -> NodePlan {
    let addresses = |host: u8| -> BTreeSet<IpAddr> {
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into());
        [Ipv4Addr::new(192, 0, 2, host).into(), v6.into()].into()
    };
    let set = PeerSetName {
        selector: "sample".into(),
        port: PeerPort::Irrelevant,
    };
    let mut ports = Ports::one(Protocol::Tcp, 80..=80);
    ports.insert(Protocol::Tcp, 8080..=8090);
    ports.insert(Protocol::Udp, 5000..=5010);
    let policy = Arc::new(ObjectName::new("sample", "sample"));
    let rule = Rule {
        action: Action::Accept,
        peers: Peers::Only {
            cidrs: AddressSet::all(),
            sets: [set.clone()].into(),
        },
        ports,
        origin: Origin {
            policy: policy.clone(),
            rule: 0,
        },
    };
    let tier = Tier {
        kind: TierKind::NetworkPolicy,
        policies: vec![policy],
        rules: vec![rule.into()],
    };
    let profile = Arc::new(Profile::from_fn(|_| Filter {
        tiers: vec![tier.clone()],
        otherwise: DefaultAction::Deny,
    }));

    let mut plan = NodePlan {
        node_addresses: addresses(4),
        ..NodePlan::default()
    };
    plan.modes.flag = Mode::Audit;
    plan.modes.audit_namespaces.insert("audited".into());
    plan.peer_sets.insert(
        set,
        PeerSet {
            synced: true,
            members: addresses(1),
        },
    );
    for (namespace, host) in [("enforced", 2), ("audited", 3)] {
        let pod = ObjectName::new(namespace, "sample");
        let endpoint = Endpoint {
            pod,
            addresses: addresses(host),
            links: [host.into()].into(),
            node_local_dns: NodeLocalDns {
                ports: Ports::one(Protocol::Udp, 53..=53),
                ..NodeLocalDns::default()
            },
            profile: profile.clone(),
        };
        plan.endpoints.insert(Uid::new(namespace), endpoint);
    }
    plan
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use fairlead_testkit::{Netns, require};

    use super::*;

    /// The kernel is real, and is made to lack an expression by being asked for it under a wrong name.
    fn on_a_kernel_without(netns: &Netns, lacking: &str) -> Result<Option<Error>, Error> {
        try_sample(&Ports::NONE, |mut state| {
            for rule in state
                .chains
                .values_mut()
                .flat_map(|chain| std::sync::Arc::make_mut(&mut chain.rules))
            {
                let mut expressions = rule.expressions();
                for each in expressions.iter_mut().filter(|each| each.name == lacking) {
                    each.name = "absent".into();
                }
                *rule = expressions.into_iter().collect();
            }
            netns.enter(|| dry_run(&state))
        })
    }

    /// x86-64 Azure Linux 3 and Linux 5.14 have these. The former lacks `fib` and `socket`.
    #[test]
    fn the_table_uses_only_expressions_that_every_supported_kernel_has() {
        let state =
            with_loopback_rules(&Ruleset::of(&sample_plan(), &"53/udp,53/tcp".parse().unwrap())).unwrap();
        let rules = state.chains.values().flat_map(|chain| chain.rules.iter());
        let used: BTreeSet<_> = rules
            .flat_map(|rule| rule.expressions())
            .map(|each| each.name)
            .collect();
        let supported = "bitwise cmp counter ct dynset immediate limit log lookup meta payload";
        assert_eq!(Vec::from_iter(used).join(" "), supported);
    }

    #[test]
    fn a_dry_run_leaves_nothing_and_fails_only_for_what_enforcement_needs() {
        let netns = require!(Netns::new("probe"));
        assert_eq!(netns.enter(|| rules(&Ports::NONE)), Ok(None));
        assert!(matches!(on_a_kernel_without(&netns, "log"), Ok(Some(_))));
        let error = on_a_kernel_without(&netns, "ct").unwrap_err().to_string();
        assert!(
            error.starts_with("cannot add a rule to the nftables chain"),
            "{error}"
        );
        assert_eq!(netns.enter(chains), Ok(Vec::new()));
    }
}
