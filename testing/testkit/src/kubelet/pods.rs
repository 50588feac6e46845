//! Pods that run on the real node.

use std::fs::{self, File};
use std::net::{IpAddr, UdpSocket};

use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use super::{IMAGE, RealNode};
use crate::pods::Host;
use crate::{Netns, TIMEOUT, wait_for};

/// The manifest of the pod `namespace/name`, labelled `app`, which runs a shell script once.
pub fn pod(pod: &str, app: &str, script: &str) -> Value {
    let (namespace, name) = pod.split_once('/').expect("a pod named as namespace/name");
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {"app": app}},
        "spec": {
            "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": false,
            "containers": [{"name": "main", "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]}],
        },
    })
}

/// A ready pod, in whose network a test can open sockets.
#[derive(Debug)]
pub struct RunningPod {
    pub address: IpAddr,
    network: File,
    node: Netns,
}

impl RunningPod {
    /// Calls `work` on a thread inside the pod's network namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.node.enter(|| {
            setns(&self.network, CloneFlags::CLONE_NEWNET).expect("enter a pod's network namespace");
            work()
        })
    }

    /// Converts the pod for [probes](crate::pods). Its processes are killed when the last clone is dropped.
    pub fn into_host(self) -> Host {
        Host::new(&Netns::adopt("pod", self.network), [self.address])
    }
}

impl RealNode {
    /// Waits for a pod on the pod network to be ready.
    #[track_caller]
    pub fn wait_ready(&self, pod: &Value) -> RunningPod {
        let what = format!("the pod {} to be ready", pod["metadata"]["name"]);
        let address: IpAddr = wait_for(&what, TIMEOUT, || {
            self.api.get(pod).filter(is_ready)?["status"]["podIP"]
                .as_str()?
                .parse()
                .ok()
        });
        let sandboxes = fs::read_dir(self.path("/run/netns")).expect("list the node's sandboxes");
        let found = sandboxes
            .filter_map(|entry| File::open(entry.ok()?.path()).ok())
            .find(|network| {
                self.netns.enter(|| {
                    setns(network, CloneFlags::CLONE_NEWNET).is_ok() && UdpSocket::bind((address, 0)).is_ok()
                })
            });
        RunningPod {
            address,
            network: found.expect("a sandbox has the address"),
            node: self.netns.clone(),
        }
    }

    /// Hands a pod to kubelet as a file, and returns the name of its mirror in the form of a manifest.
    pub fn add_static_pod(&self, pod: &Value) -> Value {
        let name = pod["metadata"]["name"].as_str().expect("a pod has a name");
        // kubelet reads every file here, temporary ones included, unless its name starts with a dot.
        let draft = self.dir.join(format!("{name}.json"));
        let file = self.dir.join("static-pods").join(name);
        fs::write(&draft, pod.to_string())
            .and_then(|()| fs::rename(&draft, file))
            .expect("write a static pod");
        let mut mirror = pod.clone();
        mirror["metadata"]["name"] = format!("{name}-{}", self.name()).into();
        mirror
    }

    /// The messages of the Events about a pod that give this reason, such as `FailedCreatePodSandBox`.
    #[track_caller]
    pub fn events(&self, pod: &Value, reason: &str) -> Vec<String> {
        let field = |name| {
            pod["metadata"][name]
                .as_str()
                .expect("a pod has a namespace and a name")
        };
        let namespace = field("namespace");
        let name = field("name");
        let path = format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name},reason={reason}"
        );
        self.api
            .list(&path)
            .iter()
            .filter_map(|event| Some(event["message"].as_str()?.to_owned()))
            .collect()
    }
}

/// Returns whether a Pod or a Node has the condition Ready.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
