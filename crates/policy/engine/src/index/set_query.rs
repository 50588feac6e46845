//! What a peer set selects, and the name that it has for that.

use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Action, PeerPort, PeerSetName};
use fairlead_model::pod::Pod;
use fairlead_model::policy::PodQuery;
use fairlead_model::ports::PortName;

use super::namespaces::NamespaceLabels;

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
    /// The set is for a Deny rule, which must not miss a pod. It also has the pods that might match: those
    /// that are unreadable, and those whose namespace has not been seen.
    is_for_deny: bool,
}

impl SetQuery {
    pub fn new(
        pods: &[PodQuery],
        ports: &[PortName],
        within: Option<&AddressSet>,
        action: Action,
    ) -> Arc<Self> {
        let is_for_deny = action == Action::Deny;
        let mut selector = Vec::from_iter(pods.iter().map(ToString::to_string)).join(" or ");
        for port in ports {
            selector += &format!(" port({:?}/{})", port.name, port.protocol);
        }
        if let Some(addresses) = within {
            selector += &format!(" within({addresses})");
        }
        if is_for_deny {
            selector += " or unknown";
        }
        if selector.len() > MAX_NAME_LENGTH {
            selector = format!("selectors({})", Digest::of(&selector));
        }
        Arc::new(Self {
            selector: selector.into(),
            pods: pods.into(),
            ports: ports.into(),
            reads_namespace_labels: pods.iter().any(PodQuery::reads_namespace_labels),
            within: within.cloned(),
            is_for_deny,
        })
    }

    pub fn set_name(&self, port: PeerPort) -> PeerSetName {
        PeerSetName {
            selector: self.selector.clone(),
            port,
        }
    }

    /// Returns what to index each of [`Self::pods`] by. A Deny has members whose labels are not known.
    pub fn index_keys(&self) -> impl Iterator<Item = PodQuery> {
        self.pods.iter().map(|query| {
            if self.is_for_deny {
                PodQuery::default()
            } else {
                query.clone()
            }
        })
    }

    /// Whether the pod matches the entry of [`Self::pods`] at `position`.
    pub fn matches(&self, position: usize, pod: &Pod, namespace: &NamespaceLabels) -> bool {
        let query = &self.pods[position];
        if self.is_for_deny {
            (pod.is_unreadable || query.pods.matches(&pod.labels))
                && query.may_match_namespace(&pod.name.namespace, namespace.all())
        } else {
            !pod.is_unreadable
                && query.pods.matches(&pod.labels)
                && query.matches_namespace(&pod.name.namespace, namespace.all())
        }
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
