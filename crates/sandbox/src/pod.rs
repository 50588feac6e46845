//! Finds a sandbox's Pod among the local ones, and takes the snapshot that the record keeps.

use fairlead_model::pod::Pod;
use fairlead_model::{ObjectName, Uid};

/// Returns a current snapshot of the same pod, unless its Pod is missing.
pub(crate) fn refreshed(known: &Pod, pods: &[Pod]) -> Option<Pod> {
    // A static pod outlives its mirror, and the kubelet makes another.
    find_pod(
        pods,
        &known.name,
        Some(known.mirror_of.as_ref().unwrap_or(&known.uid)),
    )
    .map(snapshot)
}

/// Finds the pod that the runtime knows by this name and UID.
pub(crate) fn find_pod<'a>(pods: &'a [Pod], name: &ObjectName, uid: Option<&Uid>) -> Option<&'a Pod> {
    // A manifest that gives no UID has its name for one, and stands for any pod of that name.
    let is_known_as = |pod: &Pod, uid: &Uid| {
        pod.uid == *uid || pod.mirror_of.as_ref() == Some(uid) || pod.uid.as_str() == name.to_string()
    };
    pods.iter()
        .find(|pod| pod.name == *name && uid.is_none_or(|uid| is_known_as(pod, uid)))
}

/// The snapshot omits the status's addresses. A binding outranks them, so their arrival must cause no save.
pub(crate) fn snapshot(pod: &Pod) -> Pod {
    Pod {
        addresses: Box::default(),
        host_addresses: Box::default(),
        ..pod.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_must_have_both_the_name_and_the_uid() {
        let pod = |uid| {
            Pod::planned(
                Uid::new(uid),
                ObjectName::new("shop", "web-0"),
                Default::default(),
            )
        };
        let mirror = || Pod {
            mirror_of: Some(Uid::new("static")),
            ..pod("m1")
        };
        let finds = |pod: Pod, name, uid| {
            find_pod(&[pod], &ObjectName::new("shop", name), Some(&Uid::new(uid))).is_some()
        };
        assert!(finds(pod("u1"), "web-0", "u1"));
        assert!(!finds(pod("u1"), "web-0", "u2"));
        assert!(finds(mirror(), "web-0", "static"));
        assert!(!finds(mirror(), "web-1", "static"));
        assert!(finds(pod("shop/web-0"), "web-0", "u2"));
    }
}
