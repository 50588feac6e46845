//! Bindings come from the CNI plugin and from the ipam role. The index gets them as one list.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::pod::Binding;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binder {
    Plugin,
    Ipam,
}

#[derive(Default)]
pub(super) struct Binders(BTreeMap<Binder, Vec<Binding>>);

impl Binders {
    /// Returns the addresses that have just gone to a new sandbox. A binder's first list is its saved one.
    pub fn replace(&mut self, binder: Binder, bindings: Vec<Binding>) -> Vec<IpAddr> {
        let pairs = |bindings: &[Binding]| -> BTreeSet<_> {
            let of = |binding: &Binding| {
                binding
                    .addresses
                    .iter()
                    .map(|ip| (*ip, binding.sandbox.clone()))
                    .collect::<Vec<_>>()
            };
            bindings.iter().flat_map(of).collect()
        };
        let now = pairs(&bindings);
        let before = self.0.insert(binder, bindings).map(|before| pairs(&before));
        before
            .iter()
            .flat_map(|before| now.difference(before))
            .map(|(address, _)| *address)
            .collect()
    }

    /// Whoever hands an address out knows best whose it is.
    pub fn merged(&self) -> Vec<Binding> {
        let of = |binder| self.0.get(&binder).into_iter().flatten();
        let leased: BTreeMap<_, _> = of(Binder::Ipam)
            .flat_map(|lease| lease.addresses.iter().map(|ip| (*ip, &lease.pod.uid)))
            .collect();
        let what_is_left = |binding: &Binding| {
            let is_its_own = |ip: &IpAddr| leased.get(ip).is_none_or(|uid| **uid == binding.pod.uid);
            Binding {
                addresses: binding.addresses.iter().copied().filter(is_its_own).collect(),
                ..binding.clone()
            }
        };
        of(Binder::Plugin)
            .map(what_is_left)
            .chain(of(Binder::Ipam).cloned())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use fairlead_model::pod::Pod;
    use fairlead_model::{ObjectName, Uid};

    use super::*;

    fn binding(pod: &str, host: u8) -> Binding {
        Binding {
            sandbox: pod.into(),
            pod: Pod::planned(Uid::new(pod), ObjectName::new("shop", pod), Default::default()),
            addresses: [[198, 18, 0, host].into()].into(),
        }
    }

    #[test]
    fn a_saved_list_has_nothing_fresh_and_a_lease_outranks_a_stale_binding() {
        let mut binders = Binders::default();
        assert!(
            binders
                .replace(Binder::Plugin, vec![binding("old", 5)])
                .is_empty()
        );
        assert!(binders.replace(Binder::Ipam, vec![binding("db", 6)]).is_empty());
        let fresh = binders.replace(Binder::Ipam, vec![binding("db", 6), binding("new", 5)]);
        assert_eq!(fresh, [IpAddr::from([198, 18, 0, 5])]);
        assert_eq!(
            binders
                .merged()
                .iter()
                .map(|binding| binding.addresses.len())
                .collect::<Vec<_>>(),
            [0, 1, 1]
        );
    }
}
