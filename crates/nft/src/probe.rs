//! Questions to the kernel about whether it could enforce policy. None of them leaves a change.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{
    Action, Endpoint, Filter, NodePlan, Otherwise, PeerPort, PeerSet, PeerSetName, Peers, Profile, Rule, Tier,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{ObjectName, Uid};

use crate::conntrack::Conntrack;
use crate::datapath::Datapath;
pub use crate::datapath::{Bypass, Interfaces};
use crate::image::Image;
use crate::kernel::Kernel;
use crate::ruleset::CUT_MARK;
use crate::{Error, Ruleset, diff};

/// Not the agent's table, so that a fault in that one has no say.
const SCRATCH_TABLE: &str = "fairlead_probe";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChainName {
    pub table: String,
    pub chain: String,
}

/// Has the kernel check, and then discard, a table such as the agent would write.
pub fn rules(allow_to_node: &Ports) -> Result<(), Error> {
    rehearse(&Image::from(&Ruleset::of(&sample_plan(), allow_to_node)))
}

pub fn conntrack() -> Result<(), Error> {
    Conntrack::open()?.flows(Some(CUT_MARK), |_| false).map(drop)
}

/// Everybody's, those of iptables-nft included.
pub fn chains() -> Result<Vec<ChainName>, Error> {
    Kernel::open()?.all_chains()
}

pub fn interfaces(pods: &[IpAddr]) -> Result<Interfaces, Error> {
    Datapath::open()?.survey(pods)
}

fn rehearse(image: &Image) -> Result<(), Error> {
    Kernel::open()?.rehearse(SCRATCH_TABLE, &diff::replacement(image))
}

/// An enforced and an audited pod, with every kind of peer and port in both directions and families.
fn sample_plan() -> NodePlan {
    let addresses = |host: u8| -> BTreeSet<IpAddr> {
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into());
        [Ipv4Addr::new(192, 0, 2, host).into(), v6.into()].into()
    };
    let set = PeerSetName { selector: "sample".into(), port: PeerPort::Irrelevant };
    let mut ports = Ports::one(Protocol::Tcp, 80..=80);
    ports.insert(Protocol::Tcp, 8080..=8090);
    ports.insert(Protocol::Udp, 5000..=5010);
    let policy = Arc::new(ObjectName::new("sample", "sample"));
    let rule = Rule {
        action: Action::Allow,
        peers: Peers::Only { cidrs: AddressSet::all(), sets: [set.clone()].into() },
        ports,
        origin: Origin { policy: policy.clone(), rule: 0 },
    };
    let tier = Tier { policies: vec![policy], rules: vec![rule.into()] };
    let profile =
        Arc::new(Profile::from_fn(|_| Filter { tiers: vec![tier.clone()], otherwise: Otherwise::Deny }));

    let mut plan = NodePlan::default();
    plan.modes.flag = Mode::Audit;
    plan.modes.audit_namespaces.insert("audited".into());
    plan.peer_sets.insert(set, PeerSet { synced: true, members: addresses(1) });
    for (namespace, host) in [("enforced", 2), ("audited", 3)] {
        let pod = ObjectName::new(namespace, "sample");
        let endpoint = Endpoint { pod, addresses: addresses(host), profile: profile.clone() };
        plan.endpoints.insert(Uid::new(namespace), endpoint);
    }
    plan
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use fairlead_lab::{Netns, require};

    use super::*;

    #[test]
    fn a_rehearsal_leaves_nothing_and_fails_on_an_expression_that_the_kernel_lacks() {
        let netns = require!(Netns::new("probe"));
        let mut image = Image::from(&Ruleset::of(&sample_plan(), &Ports::NONE));
        assert_eq!(netns.enter(|| rehearse(&image)), Ok(()));
        assert_eq!(netns.enter(chains), Ok(Vec::new()));

        let mut expressions = image.chains.values_mut().flat_map(|chain| chain.rules.iter_mut().flatten());
        expressions.find(|expression| expression.name == "fib").unwrap().name = "absent".into();
        let error = netns.enter(|| rehearse(&image)).unwrap_err().to_string();
        assert!(error.starts_with("cannot add a rule to the nftables chain"), "{error}");
    }
}
