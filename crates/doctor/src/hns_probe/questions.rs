//! What is not known of HNS, and how far an endpoint that carries no packets can settle it.

use super::Settled;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Question {
    Atomicity,
    Resets,
    OtherPolicies,
    Replies,
    Limits,
    Ipv6,
    Sctp,
    Defaults,
    HostRules,
    Services,
    Unattached,
    Restart,
    Filters,
}

pub(super) struct Text {
    pub asks: &'static str,
    pub at_best: Settled,
    pub why_open: &'static str,
    pub by_hand: &'static str,
}

impl Question {
    /// The report numbers them in this order.
    pub const ALL: [Self; 13] = [
        Self::Atomicity,
        Self::Resets,
        Self::OtherPolicies,
        Self::Replies,
        Self::Limits,
        Self::Ipv6,
        Self::Sctp,
        Self::Defaults,
        Self::HostRules,
        Self::Services,
        Self::Unattached,
        Self::Restart,
        Self::Filters,
    ];

    pub fn text(self) -> Text {
        match self {
            Self::Atomicity => Text {
                asks: "Is an Update atomic, and what does a rejected one leave?",
                at_best: Settled::Partly,
                why_open: "a gap during an Update shows only in traffic",
                by_hand: "probe an allowed and a denied port of a test pod in a loop while you edit its policy",
            },
            Self::Resets => Text {
                asks: "Which writes reset connections, and is a newly denied flow cut?",
                at_best: Settled::No,
                why_open: "it needs packets",
                by_hand: "hold a TCP connection to a test pod, add a peer to its policy, then remove your own",
            },
            Self::OtherPolicies => Text {
                asks: "Does an Update disturb other policies, and what does one with no ACL do?",
                at_best: Settled::Partly,
                why_open: "a port mapping would take one of the node's ports, and Iov one of its adapters",
                by_hand: "give a test pod a hostPort, isolate it with a policy that allows that port, and connect",
            },
            Self::Replies => Text {
                asks: "How does HNS spell an endpoint and its ACLs on reading?",
                at_best: Settled::Yes,
                why_open: "no attached endpoint was read",
                by_hand: "run this again while a pod runs on the node",
            },
            Self::Limits => Text {
                asks: "Are port ranges and long lists taken, what are the limits, and how long does a write take?",
                at_best: Settled::Partly,
                why_open: "an attached endpoint may be slower or stricter, and enforcement needs packets",
                by_hand: "allow a port range to a test pod, and probe both its ends and the ports beside them",
            },
            Self::Ipv6 => Text {
                asks: "Are IPv6 rules taken and enforced, and does 0.0.0.0/0 stay IPv4?",
                at_best: Settled::Partly,
                why_open: "enforcement and neighbour discovery need packets",
                by_hand: "on a dual-stack test pod allow 0.0.0.0/0 alone, then ::/0 alone, and probe both families",
            },
            Self::Sctp => Text {
                asks: "Are SCTP rules taken and enforced, and do ICMP errors pass for an allowed flow?",
                at_best: Settled::Partly,
                why_open: "enforcement needs packets",
                by_hand: "capture with pktmon while you send SCTP to a test pod, and UDP to an allowed, closed port",
            },
            Self::Defaults => Text {
                asks: "Is default deny per direction, and what are the default RuleType, the tie-break and the priorities?",
                at_best: Settled::Partly,
                why_open: "default deny and the tie-break show only in traffic",
                by_hand: "leave a test pod's endpoint one Allow In, and connect out; add a Block of equal priority, and connect in",
            },
            Self::HostRules => Text {
                asks: "Does an l2bridge endpoint need Host allow rules?",
                at_best: Settled::No,
                why_open: "it needs packets",
                by_hand: "leave a test pod's endpoint only a Switch Allow in each direction, and connect both ways",
            },
            Self::Services => Text {
                asks: "Do egress rules see a Service's address or its backend's, and where do probes come from?",
                at_best: Settled::No,
                why_open: "it needs packets",
                by_hand: "allow a test pod's egress to a backend alone, and connect to its Service; capture a probe with pktmon",
            },
            Self::Unattached => Text {
                asks: "Can ACLs be written before the container starts, and do they act on L1VH and accelerated NICs?",
                at_best: Settled::Partly,
                why_open: "whether they act needs packets, and such a NIC",
                by_hand: "isolate a test pod that has such a NIC, and probe it",
            },
            Self::Restart => Text {
                asks: "What survives an HNS restart, which codes come meanwhile, and do parallel writes help?",
                at_best: Settled::No,
                why_open: "a restart can cut off every pod, and parallel writes need attached endpoints",
                by_hand: "on a spare node with the agent stopped, compare Get-HnsEndpoint before and after Restart-Service hns",
            },
            Self::Filters => Text {
                asks: "Does the State filter leave out remote endpoints, and can filter keys be combined?",
                at_best: Settled::Yes,
                why_open: "no remote endpoint was read, or not every live one",
                by_hand: "run this again while a Service has a backend on another node",
            },
        }
    }
}
