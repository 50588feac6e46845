//! Which pod a new sandbox is for, and waiting for its rules. The CNI plugin and the ipam role share this.
//! An error is the reason that the pod's events will show.

use std::sync::Arc;
use std::time::Duration;

use fairlead_model::pod::Pod;
use fairlead_model::{ObjectName, Uid};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::policy::PolicyClient;

/// The agent gives up before the CNI plugin does, so that its reason reaches the pod's Events.
pub const AGENT_TIMEOUT: Duration = Duration::from_millis(4500);
/// The kubelet can hear of a pod before we do. The rest of the time is for the rules.
const POD_TIMEOUT: Duration = Duration::from_secs(3);

/// Even a pod that the API server has shown us must come through the watch: while that lags, so may the
/// watch of the policies that were made before the pod.
pub async fn identify(
    policy: &PolicyClient,
    node: &str,
    name: &ObjectName,
    uid: Option<&Uid>,
    start: Instant,
) -> Result<Pod, String> {
    let deadline = start + POD_TIMEOUT;
    let uid = timeout_at(deadline, find_uid(policy, node, name, uid)).await;
    let uid =
        uid.map_err(|_| policy.explain(&format!("the API server did not say in time which pod is {name}")))??;
    let mut pods = policy.local_pods.clone();
    let find = |pods: &Option<Arc<[Pod]>>| find_pod(pods.as_deref()?, name, uid.as_ref()).map(snapshot);
    _ = timeout_at(deadline, pods.wait_for(|pods| find(pods).is_some())).await;
    let pods = pods.borrow().clone();
    find(&pods).ok_or_else(|| {
        policy.explain(&match (&pods, &uid) {
            (None, _) => "the agent has not listed this node's pods yet".into(),
            (_, Some(uid)) => format!("the agent knows no pod {name} with the UID {uid} on {node}"),
            (_, None) => format!("the agent knows no pod {name} on {node}"),
        })
    })
}

/// The watch may still show an earlier pod of this name, so a name alone will do only for manifests.
async fn find_uid(
    policy: &PolicyClient,
    node: &str,
    name: &ObjectName,
    uid: Option<&Uid>,
) -> Result<Option<Uid>, String> {
    let (None, Some(cluster)) = (uid, &policy.cluster) else {
        return Ok(uid.cloned());
    };
    match cluster.wait().await.local_pod(node, name).await {
        Ok(Some(pod)) => Ok(Some(pod.uid)),
        Ok(None) => Err(format!("the API server has no pod {name} on {node}")),
        Err(error) => Err(format!(
            "the runtime gave no UID for {name}, and the agent {error}"
        )),
    }
}

pub async fn enforced(
    policy: &PolicyClient,
    in_kernel: oneshot::Receiver<()>,
    start: Instant,
) -> Result<(), String> {
    match timeout_at(start + AGENT_TIMEOUT, in_kernel).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(_)) => Err(policy.explain("the pod's rules are not in force")),
        Err(_) => Err(policy.explain(&format!(
            "the pod's rules are not in force after {AGENT_TIMEOUT:?}"
        ))),
    }
}

/// A newer snapshot, unless the pod is missing.
pub fn refreshed(known: &Pod, pods: &[Pod]) -> Option<Pod> {
    // A static pod outlives its mirror, and the kubelet makes another.
    find_pod(
        pods,
        &known.name,
        Some(known.mirror_of.as_ref().unwrap_or(&known.uid)),
    )
    .map(snapshot)
}

/// The pod that the runtime knows by this name and UID.
fn find_pod<'a>(pods: &'a [Pod], name: &ObjectName, uid: Option<&Uid>) -> Option<&'a Pod> {
    // A manifest that gives no UID has its name for one, and stands for any pod of that name.
    let is_known_as = |pod: &Pod, uid: &Uid| {
        pod.uid == *uid || pod.mirror_of.as_ref() == Some(uid) || pod.uid.as_str() == name.to_string()
    };
    pods.iter()
        .find(|pod| pod.name == *name && uid.is_none_or(|uid| is_known_as(pod, uid)))
}

/// Without the addresses in its status, which a binding outranks: their arrival is no reason to save.
fn snapshot(pod: &Pod) -> Pod {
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
