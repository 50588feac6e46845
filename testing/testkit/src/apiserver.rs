//! A real etcd and kube-apiserver, with no kubelet and no controllers.

mod objects;

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::http::{Client, Response};
use crate::{MissingPrerequisite, Netns, TIMEOUT, repo_root, run, tool, wait_until, write_then_rename};

/// The API server of one namespace, on its loopback. It stops when that namespace goes.
///
/// Starting takes several seconds, so put several scenarios on one server.
#[derive(Debug)]
pub struct ApiServer {
    netns: Netns,
    dir: PathBuf,
    address: Ipv4Addr,
    client: Client,
    admin_token: String,
    /// A cache of the discovery API's answers, by API path and kind.
    resources: Mutex<BTreeMap<(String, String), objects::Resource>>,
}

impl ApiServer {
    /// Returns once the server is ready. The namespace must have no default route.
    pub fn start(netns: &Netns) -> Result<Self, MissingPrerequisite> {
        Self::start_at(netns, Ipv4Addr::LOCALHOST)
    }

    /// Starts a server on `address`, for a real node whose pods use their service accounts' tokens.
    pub(crate) fn start_at(netns: &Netns, address: Ipv4Addr) -> Result<Self, MissingPrerequisite> {
        for name in ["etcd", "kube-apiserver", "openssl", "curl", "ss"] {
            tool(name)?;
        }
        let dir = netns.dir().join("apiserver");
        launch(netns, &dir, address);
        let read = |name| fs::read_to_string(dir.join(name)).expect("read the API server's credentials");
        Ok(Self {
            netns: netns.clone(),
            client: Client::trusting(netns, read("ca.crt").as_bytes()),
            admin_token: read("admin.token").trim().to_owned(),
            resources: Mutex::default(),
            dir,
            address,
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the process IDs of kube-apiserver and etcd.
    pub fn pids(&self) -> Vec<u32> {
        let pids = fs::read_to_string(self.dir.join("pids")).expect("the API server is running");
        pids.lines()
            .map(|pid| pid.parse().expect("a process id"))
            .collect()
    }

    /// Begins an outage, by killing both servers.
    pub fn stop(&self) {
        let pids = self.pids();
        fs::remove_file(self.dir.join("pids")).expect("remove the API server's list of processes");
        for pid in pids {
            kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL).expect("kill the API server");
        }
        wait_until("the API server's ports to close", TIMEOUT, || {
            self.netns
                .run("ss -Hltn '( sport = :2379 or sport = :2380 or sport = :6443 )'")
                .is_empty()
        });
    }

    /// Ends an outage. Objects and credentials are as they were, and old watches get a 410.
    pub fn restart(&self) {
        launch(&self.netns, &self.dir, self.address);
    }

    /// Returns a kubeconfig for the cluster's administrator.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// Returns a kubeconfig for the service account `kube-system/NAME`, which may do only what `rules` allow.
    ///
    /// `rules` is a ClusterRole's list: `json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])`.
    pub fn kubeconfig_for(&self, name: &str, rules: Value) -> PathBuf {
        const RBAC: &str = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": name, "namespace": "kube-system"});
        self.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
        self.apply(
            &json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}),
        );
        self.apply(&json!({
            "apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "kube-system"}],
        }));
        let path = format!("/api/v1/namespaces/kube-system/serviceaccounts/{name}/token");
        let issued = self.call("POST", &path, "application/json", &json!({"spec": {}}));
        let token = issued["status"]["token"]
            .as_str()
            .expect("a token in the TokenRequest");

        let admin = fs::read_to_string(self.kubeconfig()).expect("read the administrator's kubeconfig");
        let kubeconfig = self.dir.join(format!("kubeconfig-{name}"));
        write_then_rename(&kubeconfig, admin.replace(&self.admin_token, token));
        kubeconfig
    }

    /// Sends a request as the administrator, and returns any response. A null `body` sends none.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, content_type: &str, body: &Value) -> Response {
        let authorization = format!("Bearer {}", self.admin_token);
        let headers = [
            ("Authorization", authorization.as_str()),
            ("Content-Type", content_type),
        ];
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        match self.client.send(
            method,
            &format!("https://{}:6443{path}", self.address),
            &headers,
            &body,
        ) {
            Ok(response) => response,
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    /// Sends a request that must succeed.
    #[track_caller]
    fn call(&self, method: &str, path: &str, content_type: &str, body: &Value) -> Value {
        let Response { status, body, .. } = self.request(method, path, content_type, body);
        assert!(
            (200..300).contains(&status),
            "{method} {path} gave {status}: {body}"
        );
        serde_json::from_str(&body).expect("JSON from the API server")
    }

    /// Gets a path. Returns `None` for a 404.
    #[track_caller]
    fn read(&self, path: &str) -> Option<Value> {
        let Response { status, body, .. } = self.request("GET", path, "application/json", &Value::Null);
        assert!(matches!(status, 200 | 404), "GET {path} gave {status}: {body}");
        if status == 404 {
            return None;
        }
        Some(serde_json::from_str(&body).expect("JSON from the API server"))
    }
}

fn launch(netns: &Netns, dir: &Path, address: Ipv4Addr) {
    let mut command = netns.command(repo_root().join("scripts/apiserver.sh"));
    if !address.is_loopback() {
        command
            .env("K8S_ADDR", address.to_string())
            .env("K8S_ADMISSION_OFF", "");
    }
    run(command.arg(dir));
}
