//! Reading and writing objects of any kind, over one kept-alive connection.
//!
//! An object is named by its manifest: only `apiVersion`, `kind` and `metadata` matter for that.

use serde_json::{Value, json};

use super::ApiServer;
use crate::{TIMEOUT, wait_for};

const MERGE_PATCH: &str = "application/merge-patch+json";

#[derive(Clone, Debug)]
pub(super) struct Resource {
    plural: String,
    namespaced: bool,
}

impl ApiServer {
    /// Creates or updates an object, and returns it as stored.
    ///
    /// A `status` in it is written too, since no controller is here to do that.
    #[track_caller]
    pub fn apply(&self, object: &Value) -> Value {
        let path = format!("{}?fieldManager=testkit&force=true", self.path_of(object));
        let stored = self.call("PATCH", &path, "application/apply-patch+yaml", object);
        match object.get("status") {
            Some(status) => self.patch_status(object, status),
            None => stored,
        }
    }

    /// Applies each document in turn.
    #[track_caller]
    pub fn apply_yaml(&self, yaml: &str) -> Vec<Value> {
        let objects: Vec<Value> = serde_saphyr::from_multiple(yaml).expect("valid YAML");
        objects.iter().map(|object| self.apply(object)).collect()
    }

    /// Returns the object as it is stored now.
    #[track_caller]
    pub fn get(&self, object: &Value) -> Option<Value> {
        self.read(&self.path_of(object))
    }

    /// Lists the objects at a path such as `/api/v1/namespaces/shop/events`.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        let mut list = self.call("GET", path, "application/json", &Value::Null);
        serde_json::from_value(list["items"].take()).expect("a list with items")
    }

    /// Applies a JSON merge patch, in which null removes a key.
    #[track_caller]
    pub fn patch(&self, object: &Value, patch: &Value) -> Value {
        self.call("PATCH", &self.path_of(object), MERGE_PATCH, patch)
    }

    /// Merges `status` into the object's own.
    #[track_caller]
    pub fn patch_status(&self, object: &Value, status: &Value) -> Value {
        let path = format!("{}/status", self.path_of(object));
        self.call("PATCH", &path, MERGE_PATCH, &json!({"status": status}))
    }

    /// Deletes with no grace period, since no kubelet is here to finish a pod's deletion.
    #[track_caller]
    pub fn delete(&self, object: &Value) {
        self.call(
            "DELETE",
            &self.path_of(object),
            "application/json",
            &json!({"gracePeriodSeconds": 0}),
        );
    }

    #[track_caller]
    pub fn create_namespace(&self, name: &str, labels: &[(&str, &str)]) -> Value {
        let metadata = json!({"name": name, "labels": label_map(labels)});
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
    }

    /// Creates the pod `namespace/name` on `node`: running with `addresses`, or pending with none.
    #[track_caller]
    pub fn create_pod(&self, pod: &str, node: &str, labels: &[(&str, &str)], addresses: &[&str]) -> Value {
        let (namespace, name) = pod.split_once('/').expect("a pod named as namespace/name");
        let pod = self.apply(&json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": namespace, "name": name, "labels": label_map(labels)},
            "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]},
        }));
        if addresses.is_empty() {
            pod
        } else {
            self.set_pod_addresses(&pod, addresses)
        }
    }

    /// Marks a pod as running with these addresses, as its kubelet would.
    #[track_caller]
    pub fn set_pod_addresses(&self, pod: &Value, addresses: &[&str]) -> Value {
        let all: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
        self.patch_status(
            pod,
            &json!({"phase": "Running", "podIP": addresses.first(), "podIPs": all}),
        )
    }

    #[track_caller]
    fn path_of(&self, object: &Value) -> String {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let (Some(version), Some(kind), Some(name)) =
            (text("/apiVersion"), text("/kind"), text("/metadata/name"))
        else {
            panic!("an object needs apiVersion, kind and metadata.name: {object}");
        };
        let root = format!(
            "/{}/{version}",
            if version.contains('/') { "apis" } else { "api" }
        );
        let Resource { plural, namespaced } = self.discover(&root, kind);
        if namespaced {
            format!(
                "{root}/namespaces/{}/{plural}/{name}",
                text("/metadata/namespace").unwrap_or("default")
            )
        } else {
            format!("{root}/{plural}/{name}")
        }
    }

    #[track_caller]
    fn discover(&self, root: &str, kind: &str) -> Resource {
        let mut known = self.resources.lock().expect("no earlier discovery has failed");
        let resource = known
            .entry((root.to_owned(), kind.to_owned()))
            .or_insert_with(|| {
                // A custom resource is served a moment after its definition is stored.
                wait_for(
                    &format!("the API server to serve {kind} at {root}"),
                    TIMEOUT,
                    || {
                        self.read(root)?["resources"]
                            .as_array()?
                            .iter()
                            .find_map(|entry| {
                                let plural = entry["name"]
                                    .as_str()
                                    .filter(|name| !name.contains('/'))?
                                    .to_owned();
                                (entry["kind"] == kind).then(|| Resource {
                                    plural,
                                    namespaced: entry["namespaced"] == true,
                                })
                            })
                    },
                )
            });
        resource.clone()
    }
}

fn label_map(labels: &[(&str, &str)]) -> Value {
    labels.iter().copied().collect()
}
