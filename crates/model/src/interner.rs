//! Interns the labels, ports and names that many pods have in common, to save memory.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use crate::labels::{Label, Labels};
use crate::pod::Pod;
use crate::ports::PortName;

/// A pool smaller than this is never garbage collected.
const SMALL: usize = 256;

#[derive(Default)]
pub struct Interner {
    texts: Pool<str>,
    labels: Pool<[Label]>,
    ports: Pool<[(PortName, u16)]>,
}

impl Interner {
    /// An equal pod, whose parts are those of earlier pods wherever they are alike.
    pub fn share(&mut self, mut pod: Pod) -> Pod {
        let mut text = |text: &Arc<str>| self.texts.share(text, Arc::clone);
        pod.name.namespace = text(&pod.name.namespace);
        pod.controller = pod.controller.as_ref().map(&mut text);
        pod.node = pod.node.as_ref().map(&mut text);
        // The pods of a StatefulSet or a Job differ in one label, and have the rest in common.
        pod.labels = Labels(self.labels.share(&pod.labels.0, |labels| {
            labels
                .iter()
                .map(|(key, value)| (text(key), text(value)))
                .collect()
        }));
        pod.named_ports = self.ports.share(&pod.named_ports, Arc::clone);
        pod
    }
}

struct Pool<T: ?Sized> {
    values: HashSet<Arc<T>>,
    /// Twice what the last sweep left, so that sweeps cost each insertion a constant.
    sweep_at: usize,
}

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self {
            values: HashSet::new(),
            sweep_at: SMALL,
        }
    }
}

impl<T: ?Sized + Eq + Hash> Pool<T> {
    /// `admit` makes the pool's own copy of a value that is new to it.
    fn share(&mut self, value: &Arc<T>, admit: impl FnOnce(&Arc<T>) -> Arc<T>) -> Arc<T> {
        if let Some(known) = self.values.get(value) {
            return known.clone();
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_at = SMALL.max(2 * self.values.len());
        }
        let value = admit(value);
        self.values.insert(value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ports::Protocol;
    use crate::{ObjectName, Uid};

    fn pod(index: &str) -> Pod {
        let labels = Labels::from_iter([("app", "db"), ("index", index)]);
        Pod {
            node: Some("n1".into()),
            named_ports: [(
                PortName {
                    name: "sql".into(),
                    protocol: Protocol::Tcp,
                },
                5432,
            )]
            .into(),
            ..Pod::planned(Uid::new(index), ObjectName::new("shop", index), labels)
        }
    }

    #[test]
    fn pods_stay_equal_and_hold_one_copy_of_what_is_alike() {
        let mut interner = Interner::default();
        let shared = ["0", "0", "1"].map(|index| interner.share(pod(index)));
        assert_eq!(shared, ["0", "0", "1"].map(pod));
        let [first, twin, other] = shared;
        assert!(Arc::ptr_eq(&first.labels.0, &twin.labels.0));
        assert!(Arc::ptr_eq(&first.labels.0[0].1, &other.labels.0[0].1));
        assert!(Arc::ptr_eq(&first.name.namespace, &other.name.namespace));
        assert!(Arc::ptr_eq(&first.named_ports, &other.named_ports));
        assert!(Arc::ptr_eq(&first.node.unwrap(), &other.node.unwrap()));
    }

    #[test]
    fn what_no_pod_has_any_more_is_let_go() {
        let mut interner = Interner::default();
        let kept = interner.share(pod("kept"));
        (0..20 * SMALL).for_each(|index| _ = interner.share(pod(&index.to_string())));
        assert!(interner.labels.values.len() <= SMALL && interner.texts.values.len() <= 3 * SMALL);
        assert!(Arc::ptr_eq(&kept.labels.0, &interner.share(pod("kept")).labels.0));
    }
}
