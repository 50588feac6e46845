//! What a peer set selects, and the name that it has for that.

use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::digest::Digest;
use fairlead_model::labels::Selector;
use fairlead_model::plan::{PeerPort, PeerSetName};
use fairlead_model::pod::{PeerNode, Pod};
use fairlead_model::policy::PodQuery;
use fairlead_model::ports::PortName;

use super::namespaces::NamespaceLabels;
use crate::certainty::Certainty;

/// A name is compared and saved again and again, so a longer one gives way to its digest.
const MAX_NAME_LENGTH: usize = 4096;

/// Selects one peer set or, with named ports, one for each number that the names have.
#[derive(Debug)]
pub(super) struct SetQuery {
    pub selector: Arc<str>,
    /// A member matches any of these.
    pub pods: Vec<PodQuery>,
    /// They are sorted, and share a protocol.
    pub ports: Vec<PortName>,
    pub reads_namespace_labels: bool,
    /// An `ipBlock` with a named port selects the pods inside it, because only a pod can give the name a number.
    within: Option<AddressSet>,
    /// The set is of the nodes that match any of these, and has no pods.
    pub nodes: Vec<Selector>,
    pub membership: Membership,
}

/// What a set does about objects that only may match: those that are unreadable, and the pods of a namespace
/// that has not been seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Membership {
    /// It leaves them out, as an Accept or a Pass needs.
    Certain,
    /// It takes them in, as a Deny needs.
    Possible,
    /// It has only them, for the Deny that follows a Pass.
    Doubtful,
    /// It has only the unreadable pods, on which a port name may have any number.
    Unreadable,
}

impl Membership {
    /// Such a set is nearly always empty, so the plan has it, and its rule, only while it has members.
    pub fn is_only_of_doubts(self) -> bool {
        matches!(self, Self::Doubtful | Self::Unreadable)
    }

    fn admits(self, certainty: Certainty, is_unreadable: bool) -> bool {
        match self {
            Self::Certain => certainty == Certainty::Yes,
            Self::Possible => certainty != Certainty::No,
            Self::Doubtful => certainty == Certainty::Maybe,
            Self::Unreadable => certainty == Certainty::Maybe && is_unreadable,
        }
    }

    fn set_name(self, mut selector: String) -> Arc<str> {
        selector += match self {
            Self::Certain => "",
            Self::Possible => " or unknown",
            Self::Doubtful => " if unknown",
            Self::Unreadable => " if unreadable",
        };
        if selector.len() > MAX_NAME_LENGTH {
            selector = format!("selectors({})", Digest::of(&selector));
        }
        selector.into()
    }
}

impl SetQuery {
    pub fn of_pods(
        pods: &[PodQuery],
        ports: &[PortName],
        within: Option<&AddressSet>,
        membership: Membership,
    ) -> Arc<Self> {
        let mut selector = Vec::from_iter(pods.iter().map(ToString::to_string)).join(" or ");
        for port in ports {
            selector += &format!(" port({:?}/{})", port.name, port.protocol);
        }
        if let Some(addresses) = within {
            selector += &format!(" within({addresses})");
        }
        Arc::new(Self {
            selector: membership.set_name(selector),
            pods: pods.into(),
            ports: ports.into(),
            reads_namespace_labels: pods.iter().any(PodQuery::reads_namespace_labels),
            within: within.cloned(),
            nodes: Vec::new(),
            membership,
        })
    }

    pub fn of_nodes(nodes: &[Selector], membership: Membership) -> Arc<Self> {
        let selectors = nodes.iter().map(|selector| format!("nodes({selector})"));
        Arc::new(Self {
            selector: membership.set_name(Vec::from_iter(selectors).join(" or ")),
            pods: Vec::new(),
            ports: Vec::new(),
            reads_namespace_labels: false,
            within: None,
            nodes: nodes.into(),
            membership,
        })
    }

    pub fn is_of_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn set_name(&self, port: PeerPort) -> PeerSetName {
        PeerSetName {
            selector: self.selector.clone(),
            port,
        }
    }

    /// Whether the pod matches the entry of [`Self::pods`] at `position`.
    pub fn matches(&self, position: usize, pod: &Pod, namespace: &NamespaceLabels) -> bool {
        let certainty = Certainty::of_pod(&self.pods[position], pod, namespace.all());
        self.membership.admits(certainty, pod.is_unreadable)
    }

    pub fn has_node(&self, node: &PeerNode) -> bool {
        let certainty = Certainty::any(self.nodes.iter().map(|nodes| Certainty::of_node(nodes, node)));
        self.membership.admits(certainty, node.is_unreadable)
    }

    /// Returns which of the query's sets a matching pod is in.
    pub fn sets_of(&self, pod: &Pod) -> impl Iterator<Item = PeerPort> {
        let declared = if self.ports.is_empty() {
            &[]
        } else {
            &pod.named_ports[..]
        };
        let numbers = declared
            .iter()
            .filter(|(name, _)| self.ports.binary_search(name).is_ok())
            .map(|(_, number)| PeerPort::Number(*number));
        numbers.chain(self.ports.is_empty().then_some(PeerPort::Irrelevant))
    }

    pub fn may_hold(&self, address: IpAddr) -> bool {
        self.within.as_ref().is_none_or(|set| set.contains(address))
    }
}
