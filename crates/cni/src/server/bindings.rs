//! Which sandbox holds which addresses, for which pod.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::wire::{Attachment, NetnsFile};
use fairlead_model::pod::{Binding, Pod};

use fairlead_sandbox::pod as sandbox_pod;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Bindings(pub BTreeMap<Attachment, Bound>);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Bound {
    pub network: String,
    /// As last seen.
    pub pod: Pod,
    pub addresses: BTreeSet<IpAddr>,
    pub traces: Traces,
}

/// What the sandbox has on the node, and will take with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Traces {
    /// The indexes of the node's ends of its links.
    pub links: BTreeSet<u32>,
    pub netns: Option<NetnsFile>,
}

/// Each answer is `false` in case of doubt.
pub(super) trait Witness {
    fn link_is_gone(&self, index: u32) -> bool;
    fn netns_is_gone(&self, file: &NetnsFile) -> bool;
}

impl Traces {
    /// A link has the last word: a running pod can lose its route, or the file that names its namespace.
    pub fn prove_gone(&self, witness: &impl Witness) -> bool {
        if self.links.is_empty() {
            return self
                .netns
                .as_ref()
                .is_some_and(|file| witness.netns_is_gone(file));
        }
        self.links.iter().all(|index| witness.link_is_gone(*index))
    }
}

impl Bindings {
    /// Takes the addresses from other attachments, and returns how many that leaves with none. One that
    /// has more keeps those, since a clash of addresses is no proof that its sandbox is gone.
    pub fn supersede(&mut self, claimant: &Attachment, addresses: &BTreeSet<IpAddr>) -> usize {
        for (_, bound) in self
            .0
            .iter_mut()
            .filter(|(attachment, _)| *attachment != claimant)
        {
            bound.addresses.retain(|address| !addresses.contains(address));
        }
        self.end(|_, bound| bound.addresses.is_empty())
    }

    /// Returns how many it supersedes.
    pub fn bind(&mut self, attachment: Attachment, bound: Bound) -> usize {
        let superseded = self.supersede(&attachment, &bound.addresses);
        self.0.insert(attachment, bound);
        superseded
    }

    /// Returns how many ended.
    pub fn end(&mut self, mut is_over: impl FnMut(&Attachment, &Bound) -> bool) -> usize {
        self.0
            .extract_if(.., |attachment, bound| is_over(attachment, bound))
            .count()
    }

    /// A pod that is missing keeps its last snapshot.
    pub fn refresh(&mut self, pods: &[Pod]) {
        for bound in self.0.values_mut() {
            if let Some(pod) = sandbox_pod::refreshed(&bound.pod, pods) {
                bound.pod = pod;
            }
        }
    }

    pub fn holds(&self, attachment: &Attachment, addresses: &BTreeSet<IpAddr>) -> bool {
        self.0
            .get(attachment)
            .is_some_and(|bound| bound.addresses.is_superset(addresses))
    }

    pub fn for_policy(&self) -> Vec<Binding> {
        let binding = |(attachment, bound): (&Attachment, &Bound)| Binding {
            sandbox: attachment.to_string().into(),
            pod: bound.pod.clone(),
            addresses: bound.addresses.iter().copied().collect(),
        };
        self.0.iter().map(binding).collect()
    }
}

#[cfg(test)]
mod tests {
    use fairlead_model::{ObjectName, Uid};

    use super::*;

    fn pod(uid: &str, app: &str) -> Pod {
        Pod::planned(
            Uid::new(uid),
            ObjectName::new("shop", "web-0"),
            [("app", app)].into_iter().collect(),
        )
    }

    fn mirror(uid: &str, app: &str) -> Pod {
        Pod {
            mirror_of: Some(Uid::new("static")),
            ..pod(uid, app)
        }
    }

    fn bind(bindings: &mut Bindings, container: &str, pod: Pod, hosts: &[u8]) -> usize {
        let addresses = hosts
            .iter()
            .map(|host| IpAddr::from([198, 18, 0, *host]))
            .collect();
        let bound = Bound {
            network: "pods".into(),
            pod,
            addresses,
            traces: Traces::default(),
        };
        bindings.bind(
            Attachment {
                container: container.into(),
                interface: "eth0".into(),
            },
            bound,
        )
    }

    fn summary(bindings: &Bindings) -> Vec<String> {
        let line = |Binding {
                        sandbox,
                        pod,
                        addresses,
                    }| {
            format!(
                "{sandbox} {} {} {addresses:?}",
                pod.uid,
                pod.labels.get("app").unwrap()
            )
        };
        bindings.for_policy().into_iter().map(line).collect()
    }

    #[test]
    fn an_address_passes_to_the_newest_sandbox_and_takes_no_other_with_it() {
        let mut bindings = Bindings::default();
        bind(&mut bindings, "c1", pod("u1", "a"), &[5, 6]);
        assert_eq!(bind(&mut bindings, "c2", pod("u2", "b"), &[5]), 0);
        assert_eq!(
            summary(&bindings),
            ["c1:eth0 u1 a [198.18.0.6]", "c2:eth0 u2 b [198.18.0.5]"]
        );
        assert_eq!(bind(&mut bindings, "c2", pod("u2", "b"), &[5, 6]), 1);
        assert_eq!(summary(&bindings), ["c2:eth0 u2 b [198.18.0.5, 198.18.0.6]"]);
    }

    #[test]
    fn a_snapshot_follows_its_own_pod_and_not_a_namesake() {
        let mut bindings = Bindings::default();
        bind(&mut bindings, "c1", pod("u1", "a"), &[5]);
        bindings.refresh(&[pod("u1", "b")]);
        bindings.refresh(&[]);
        bindings.refresh(&[pod("u2", "c")]);
        assert_eq!(summary(&bindings), ["c1:eth0 u1 b [198.18.0.5]"]);
    }

    #[test]
    fn a_static_pod_follows_its_new_mirror() {
        let mut bindings = Bindings::default();
        bind(&mut bindings, "c1", mirror("m1", "a"), &[5]);
        bindings.refresh(&[mirror("m2", "b")]);
        assert_eq!(summary(&bindings), ["c1:eth0 m2 b [198.18.0.5]"]);
    }

    #[test]
    fn a_sandbox_with_a_link_left_is_not_gone() {
        struct OnlyLinkSevenIsLeft;
        impl Witness for OnlyLinkSevenIsLeft {
            fn link_is_gone(&self, index: u32) -> bool {
                index != 7
            }
            fn netns_is_gone(&self, _: &NetnsFile) -> bool {
                true
            }
        }
        let file = Some(NetnsFile {
            path: "/run/netns/c1".into(),
            folder: (1, 1),
        });
        let is_gone = |links: &[u32], netns| {
            Traces {
                links: links.iter().copied().collect(),
                netns,
            }
            .prove_gone(&OnlyLinkSevenIsLeft)
        };
        assert!(!is_gone(&[7, 8], file.clone()));
        assert!(is_gone(&[8], None));
        assert!(is_gone(&[], file));
        assert!(!is_gone(&[], None));
    }
}
