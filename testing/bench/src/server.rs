//! The generator or a real kube-apiserver, behind the few operations that the rows need.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use fairlead_testkit::{ApiServer, MissingPrerequisite, Netns};
use serde_json::{Value, json};

use crate::generator::Generator;
use crate::load::{Kind, Load, Object};
use crate::usage;

/// The HTTP client keeps this many connections open.
const WRITERS: usize = 3;
const MERGE_PATCH: &str = "application/merge-patch+json";

pub enum Server {
    Generated(Generator),
    Real(Box<ApiServer>),
}

impl Server {
    /// It holds no objects yet.
    pub fn start(netns: &Netns, is_real: bool) -> Result<Self, MissingPrerequisite> {
        Ok(if is_real {
            Self::Real(Box::new(ApiServer::start(netns)?))
        } else {
            Self::Generated(Generator::start(netns, std::iter::empty()))
        })
    }

    pub fn fill(&self, load: Load) {
        let api = match self {
            Self::Generated(generator) => return generator.fill(load.objects()),
            Self::Real(api) => api,
        };
        let mut objects = load.objects().peekable();
        while let Some(object) = objects.next_if(|object| object.namespace.is_empty()) {
            create(api, &object);
        }
        let objects = Mutex::new(objects);
        let next = || objects.lock().expect("no writer has failed").next();
        thread::scope(|scope| {
            for _ in 0..WRITERS {
                scope.spawn(|| {
                    while let Some(object) = next() {
                        create(api, &object);
                    }
                });
            }
        });
    }

    /// Writes only what differs between two loads with the same numbers of objects.
    pub fn replace_load(&self, old: Load, new: Load) {
        let sizes = |load: Load| (load.pods, load.namespaces, load.policies);
        assert_eq!(sizes(old), sizes(new), "the loads must name the same objects");
        for (old, new) in old
            .objects()
            .zip(new.objects())
            .filter(|(old, new)| old.json != new.json)
        {
            // A pod cannot change its node.
            if new.kind == Kind::Pod {
                self.delete(old);
                self.create(new);
            } else {
                self.update(new);
            }
        }
    }

    /// Returns the pod's UID, which the real server chooses.
    pub fn create(&self, pod: Object) -> String {
        let stored = match self {
            Self::Generated(generator) => {
                generator.put(pod.clone());
                pod.json
            }
            Self::Real(api) => create(api, &pod),
        };
        parse(&stored)["metadata"]["uid"]
            .as_str()
            .expect("a pod has a UID")
            .to_owned()
    }

    pub fn delete(&self, object: Object) {
        match self {
            Self::Generated(generator) => generator.delete(object),
            Self::Real(api) => api.delete(&parse(&object.json)),
        }
    }

    pub fn put_network_config(&self, config: Value) {
        match self {
            Self::Generated(generator) => generator.put(Object::new(Kind::NetworkConfig, config)),
            Self::Real(api) => {
                api.apply(&network_config_definition());
                api.apply(&config);
            }
        }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        match self {
            Self::Generated(generator) => generator.kubeconfig(),
            Self::Real(api) => api.kubeconfig(),
        }
    }

    /// Returns the URL, and the options with which curl authenticates.
    pub fn access(&self) -> (String, Vec<String>) {
        match self {
            Self::Generated(generator) => (generator.url(), Vec::new()),
            Self::Real(api) => {
                let token = fs::read_to_string(api.dir().join("admin.token")).expect("read the token");
                let authority = api.dir().join("ca.crt").display().to_string();
                let options = ["--cacert", &authority, "--oauth2-bearer", token.trim()];
                ("https://127.0.0.1:6443".into(), options.map(str::to_owned).into())
            }
        }
    }

    /// Changes an existing pod's labels, or an existing policy's spec.
    pub fn update(&self, object: Object) {
        match self {
            Self::Generated(generator) => generator.put(object),
            Self::Real(api) => {
                let new = parse(&object.json);
                let patch = match object.kind {
                    Kind::Pod => json!({"metadata": {"labels": new["metadata"]["labels"]}}),
                    _ => json!({"spec": new["spec"]}),
                };
                write(
                    api,
                    "PATCH",
                    &format!("{}/{}", object.collection(), object.name),
                    &patch,
                );
            }
        }
    }

    /// Causes an event for an object that the server already holds, and changes nothing of its meaning.
    pub fn touch(&self, object: &Object) {
        match self {
            Self::Generated(generator) => generator.put(object.clone()),
            Self::Real(api) => {
                api.patch(
                    &parse(&object.json),
                    &json!({"metadata": {"annotations": {"touch": unique_text()}}}),
                );
            }
        }
    }

    /// Makes every watcher list again.
    pub fn expire_watches(&self) {
        match self {
            Self::Generated(generator) => generator.expire_watches(),
            Self::Real(api) => {
                // A watch that has missed no write could resume.
                api.apply(
                    &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "latest"},
                    "data": {"touch": unique_text()}}),
                );
                api.stop();
                api.restart();
            }
        }
    }

    /// Counts since the watches last expired. The real server also counts lists of one.
    pub fn pod_pages_served(&self) -> usize {
        match self {
            Self::Generated(generator) => generator.pod_pages_served(),
            Self::Real(api) => {
                let metrics = api.request("GET", "/metrics", "text/plain", &Value::Null).body;
                let lists = r#"apiserver_request_total{code="200",resource="pods",verb="LIST"}"#;
                fairlead_testkit::sum_samples(&metrics, lists).unwrap_or_default() as usize
            }
        }
    }

    /// That of kube-apiserver and etcd. The generator counts none.
    pub fn cpu_time(&self) -> Duration {
        match self {
            Self::Generated(_) => Duration::ZERO,
            Self::Real(api) => api.pids().into_iter().map(usage::cpu_time).sum(),
        }
    }

    /// Has kube-apiserver run its garbage collector.
    pub fn collect_garbage(&self) {
        if let Self::Real(api) = self {
            let reply = api.request(
                "GET",
                "/debug/pprof/heap?gc=1&debug=1",
                "text/plain",
                &Value::Null,
            );
            assert_eq!(reply.status, 200, "{}", reply.body);
        }
    }
}

/// The real server ignores a write that changes nothing.
fn unique_text() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed).to_string()
}

/// Returns a CRD that takes any fields, so that Azure's own is not needed.
fn network_config_definition() -> Value {
    let kind = Kind::NetworkConfig.name();
    let plural = Kind::NetworkConfig.path().1;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.acn.azure.com")},
        "spec": {"group": "acn.azure.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha", "served": true, "storage": true, "schema": schema,
                "subresources": {"status": {}}}]}})
}

fn create(api: &ApiServer, object: &Object) -> String {
    let mut new = parse(&object.json);
    let metadata = new["metadata"].as_object_mut().expect("metadata");
    metadata.retain(|key, _| !matches!(key.as_str(), "resourceVersion" | "uid" | "managedFields"));
    let status = new.as_object_mut().and_then(|fields| fields.remove("status"));
    let collection = object.collection();
    let stored = write(api, "POST", &collection, &new);
    if let Some(status) = status {
        write(
            api,
            "PATCH",
            &format!("{collection}/{}/status", object.name),
            &json!({"status": status}),
        );
    }
    stored
}

/// The reply is not parsed, which would slow the filling.
fn write(api: &ApiServer, method: &str, path: &str, body: &Value) -> String {
    let reply = api.request(
        method,
        path,
        if method == "PATCH" {
            MERGE_PATCH
        } else {
            "application/json"
        },
        body,
    );
    assert!(
        reply.status < 300,
        "{method} {path} gave {}: {}",
        reply.status,
        reply.body
    );
    reply.body
}

fn parse(object: &str) -> Value {
    serde_json::from_str(object).expect("an object is JSON")
}
