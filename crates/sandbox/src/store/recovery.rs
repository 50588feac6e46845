//! Recovers the bindings from the saved plan when `bindings.json` is lost.
//!
//! The plan does not name a sandbox's container, so no DEL ends a recovered binding. It ends with its links, or
//! once the Pods show that it is out of date.

use std::collections::BTreeSet;
use std::sync::Arc;

use fairlead_model::pod::Pod;

use crate::pod::snapshot;
use crate::record::Record;
use crate::{Attachment, LinksByAddress, Sandbox};

/// No runtime gives an interface this name.
const INTERFACE: &str = "";

/// Binds each pod to those of its addresses that are still in use, or to all of them if there is no scan.
pub(super) fn recover(record: &mut Record, pods: Vec<Pod>, scan: impl FnOnce() -> Option<LinksByAddress>) {
    if pods.is_empty() {
        return;
    }
    let scan = scan();
    let allocated = record.allocated.values().flat_map(|sandbox| &sandbox.addresses);
    let allocated: BTreeSet<_> = allocated.copied().collect();
    for pod in pods {
        let mut sandbox = Sandbox::default();
        for address in pod
            .addresses
            .iter()
            .filter(|address| !allocated.contains(address))
        {
            match scan.as_ref().map(|scan| scan.get(address)) {
                Some(None) => continue,
                Some(Some(links)) => sandbox.host.links.extend(links),
                None => {}
            }
            sandbox.addresses.insert(*address);
        }
        if sandbox.addresses.is_empty() {
            continue;
        }
        // A pod that has given itself another's address must not cost either of them its binding.
        let is_taken = |link: &u32| {
            record
                .attached
                .values()
                .any(|other| other.host.links.contains(link))
        };
        sandbox.host.links.retain(|link| !is_taken(link));
        tracing::warn!(pod = %pod.name, addresses = ?sandbox.addresses, "recovered a binding from the saved plan");
        let attachment = Attachment {
            container: pod.uid.to_string(),
            interface: INTERFACE.into(),
        };
        sandbox.pod = Some(Arc::new(snapshot(&pod)));
        record.attach(attachment, sandbox);
    }
}

/// Returns how many recovered bindings ended. The plan may have been a few seconds behind the lost file.
pub(super) fn end_outdated(record: &mut Record, pods: &[Pod]) -> usize {
    record.detach(|attachment, sandbox| {
        let Some(bound) = sandbox.pod.as_ref().filter(|_| attachment.interface == INTERFACE) else {
            return false;
        };
        let mut live = pods.iter().filter(|pod| pod.is_on_pod_network());
        let reports_it = |pod: &Pod| {
            pod.addresses
                .iter()
                .any(|address| sandbox.addresses.contains(address))
        };
        match live.clone().find(|pod| pod.uid == bound.uid) {
            Some(own) if own.addresses.is_empty() => false,
            // Without a link, nothing else would ever end it.
            _ if sandbox.host.links.is_empty() => true,
            Some(own) if reports_it(own) => false,
            _ => live.any(reports_it),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use fairlead_model::{ObjectName, Uid};

    use super::*;

    fn pod(name: &str, numbers: &[u8]) -> Pod {
        Pod {
            addresses: numbers
                .iter()
                .map(|number| IpAddr::from([198, 18, 0, *number]))
                .collect(),
            ..Pod::planned(Uid::new(name), ObjectName::new("shop", name), Default::default())
        }
    }

    #[test]
    fn a_recovered_binding_lasts_until_the_pods_contradict_it() {
        // The last two say whether it lasts with a link, and without one.
        let cases = [
            (vec![pod("web", &[]), pod("old", &[1])], true, true),
            (vec![pod("web", &[1])], true, false),
            (vec![], true, false),
            (vec![pod("new", &[1])], false, false),
            (vec![pod("web", &[2]), pod("new", &[1])], false, false),
        ];
        for (pods, with_link, without) in cases {
            let scan = LinksByAddress::from([([198, 18, 0, 1].into(), [7].into())]);
            for (scan, lasts) in [(Some(scan), with_link), (None, without)] {
                let mut record = Record::default();
                recover(&mut record, vec![pod("web", &[1])], || scan);
                end_outdated(&mut record, &pods);
                assert_eq!(record.attached.len(), usize::from(lasts), "{pods:?}");
            }
        }
    }

    #[test]
    fn a_sandbox_that_is_gone_is_not_recovered() {
        let mut record = Record::default();
        recover(
            &mut record,
            vec![pod("web", &[1])],
            || Some(LinksByAddress::new()),
        );
        assert_eq!(record, Record::default());
    }
}
