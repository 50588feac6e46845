//! The cluster that is measured.
//!
//! Each policy selects one app. Apps are spread evenly over the namespaces, and pods over the apps. Beside them,
//! the namespace `probe` holds the pods that real packets pass between.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_testkit::pods::NODE_V4;
use serde_json::{Value, json};

use crate::pod::Pod;

pub const NODE: &str = "n1";
/// Stands where the generator writes an object's `resourceVersion`.
pub const VERSION: &str = "000000000";
/// The UDP port on which the probe `server` admits the app `client`.
pub const OPEN_PORT: u16 = 5000;

/// The agent's `limit` for every list but that of other nodes' pods.
pub const PAGE_SIZE: usize = 500;
/// The agent's `limit` for other nodes' pods.
pub const REMOTE_PODS_PAGE_SIZE: usize = 250;

pub const SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 251);
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 252);
/// On another node, and of the app `client`.
pub const PEER: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 1);
pub const STRANGER: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 2);

/// 198.18.0.0/15 holds no more, so further pods have IPv6 addresses.
const IPV4_PODS: usize = 120_000;
const PODS_PER_NODE: usize = 110;
const TEAMS: usize = 20;
/// One policy in this many admits every pod of the cluster.
const WIDE_OPEN: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Namespace,
    Node,
    NetworkConfig,
    Policy,
    Pod,
    /// The load has none of these two, but a peer lists them.
    Service,
    EndpointSlice,
}

#[derive(Clone, Debug)]
pub struct Object {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    /// Empty but for a pod.
    pub node: String,
    pub json: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub pods: usize,
    pub local_pods: usize,
    pub namespaces: usize,
    pub policies: usize,
    /// No policy has a selector for a peer.
    pub cidr_only: bool,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Namespace,
        Self::Node,
        Self::NetworkConfig,
        Self::Policy,
        Self::Pod,
        Self::Service,
        Self::EndpointSlice,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Namespace => "Namespace",
            Self::Node => "Node",
            Self::NetworkConfig => "NodeNetworkConfig",
            Self::Policy => "NetworkPolicy",
            Self::Pod => "Pod",
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
        }
    }

    /// The root of its API group, and its plural.
    pub fn path(self) -> (&'static str, &'static str) {
        match self {
            Self::Namespace => ("/api/v1", "namespaces"),
            Self::Node => ("/api/v1", "nodes"),
            Self::NetworkConfig => ("/apis/acn.azure.com/v1alpha", "nodenetworkconfigs"),
            Self::Policy => ("/apis/networking.k8s.io/v1", "networkpolicies"),
            Self::Pod => ("/api/v1", "pods"),
            Self::Service => ("/api/v1", "services"),
            Self::EndpointSlice => ("/apis/discovery.k8s.io/v1", "endpointslices"),
        }
    }
}

impl Object {
    /// The path of the list that holds it.
    pub fn collection(&self) -> String {
        let (root, plural) = self.kind.path();
        match self.namespace.as_str() {
            "" => format!("{root}/{plural}"),
            namespace => format!("{root}/namespaces/{namespace}/{plural}"),
        }
    }

    pub fn new(kind: Kind, mut object: Value) -> Self {
        object["metadata"]["resourceVersion"] = VERSION.into();
        let text = |key: &str| object["metadata"][key].as_str().unwrap_or_default().to_owned();
        Self {
            kind,
            namespace: text("namespace"),
            name: text("name"),
            node: String::new(),
            json: object.to_string(),
        }
    }
}

impl Load {
    pub const STANDARD: Self = Self {
        pods: 20_000,
        local_pods: 250,
        namespaces: 200,
        policies: 1_000,
        cidr_only: false,
    };
    pub const SMALL: Self = Self {
        pods: 600,
        local_pods: 10,
        namespaces: 4,
        policies: 20,
        cidr_only: false,
    };

    /// Namespaces come before what is in them.
    pub fn objects(self) -> impl Iterator<Item = Object> {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE},
            "status": {"addresses": [{"type": "InternalIP", "address": NODE_V4}]}});
        [Object::new(Kind::Node, node), namespace("probe", "probe")]
            .into_iter()
            .chain(
                (0..self.namespaces).map(|n| namespace(&format!("ns-{n}"), &format!("team-{}", n % TEAMS))),
            )
            .chain(self.probes())
            .chain((0..self.policies).map(move |app| self.policy(app)))
            .chain((0..self.pods).map(move |index| self.pod(index)))
    }

    /// Returns the least number of pages in which the agent lists other nodes' pods.
    pub fn remote_pod_pages(self) -> usize {
        (self.pods - self.local_pods).div_ceil(REMOTE_PODS_PAGE_SIZE)
    }

    /// The first `local_pods` are on our node.
    pub fn pod(self, index: usize) -> Object {
        self.pod_at(index, self.address(index))
    }

    /// The pod at an address that none has otherwise. `index` is below 65,536.
    pub fn moved_pod(self, index: usize) -> Object {
        self.pod_at(
            index,
            Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, index as u16).into(),
        )
    }

    pub fn pod_at(self, index: usize, address: IpAddr) -> Object {
        let app = index % self.policies;
        let node = if index < self.local_pods {
            NODE.into()
        } else {
            format!("node-{}", index / PODS_PER_NODE)
        };
        Pod {
            serial: index,
            namespace: &self.namespace_of(app),
            name: &format!("app-{app}-7c9d8b6f54-{index:05x}"),
            app: &format!("app-{app}"),
            tier: if app < self.namespaces { "front" } else { "back" },
            node: &node,
            address: Some(address),
        }
        .object()
    }

    fn address(self, index: usize) -> IpAddr {
        let offset = index as u32;
        match index {
            _ if index < self.local_pods => {
                Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + offset).into()
            }
            ..IPV4_PODS => Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 1, 0).to_bits() + offset).into(),
            _ => Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, (offset >> 16) as u16, offset as u16).into(),
        }
    }

    fn namespace_of(self, app: usize) -> String {
        format!("ns-{}", app % self.namespaces)
    }

    fn policy(self, app: usize) -> Object {
        let block = json!({"ipBlock": {"cidr": format!("203.0.113.{}/28", app % 16 * 16)}});
        let (from, to) = if self.cidr_only {
            (
                json!([block, {"ipBlock": {"cidr": "198.18.0.0/16", "except": ["198.18.128.0/24"]}}]),
                block.clone(),
            )
        } else {
            let neighbour = apps(&[&format!("app-{}", (app + self.namespaces) % self.policies)]);
            let fronts = json!({"namespaceSelector": {"matchLabels": {"team": format!("team-{}", app % TEAMS)}},
                "podSelector": {"matchLabels": {"tier": "front"}}});
            let wider = if app.is_multiple_of(WIDE_OPEN) {
                json!({"namespaceSelector": {}})
            } else {
                fronts
            };
            let callee = (app + 1) % self.policies;
            let mut to = apps(&[&format!("app-{callee}")]);
            to["namespaceSelector"] =
                json!({"matchLabels": {"kubernetes.io/metadata.name": self.namespace_of(callee)}});
            (json!([neighbour, wider]), to)
        };
        // The real server would fill in the protocol, and a peer relies on that.
        let tcp = |port: u16| json!({"port": port, "protocol": "TCP"});
        let rules = json!({"ingress": [{"from": from, "ports": [tcp(8080)]}], "egress": [
            {"to": [to], "ports": [tcp(8080)]},
            {"to": [block], "ports": [tcp(443), {"port": 53, "protocol": "UDP"}]}]});
        let name = format!("app-{app}");
        policy(&self.namespace_of(app), &name, &name, rules)
    }

    /// Returns the policy of the probe `server`.
    pub fn server_policy(self, admits_stranger: bool) -> Object {
        let (mut from, stranger) = if self.cidr_only {
            (vec![host(CLIENT), host(PEER)], host(STRANGER))
        } else {
            (vec![apps(&["client"])], apps(&["stranger"]))
        };
        if admits_stranger {
            from.push(stranger);
        }
        ingress_policy("server", from.into(), OPEN_PORT)
    }

    fn probes(self) -> [Object; 6] {
        let to = if self.cidr_only {
            host(SERVER)
        } else {
            apps(&["server"])
        };
        [
            probe_pod("server", "server", NODE, SERVER),
            probe_pod("client", "client", NODE, CLIENT),
            probe_pod("peer", "client", "node-0", PEER),
            probe_pod("stranger", "stranger", "node-0", STRANGER),
            self.server_policy(false),
            policy(
                "probe",
                "client",
                "client",
                json!({"egress": [{"to": [to], "ports": [{"protocol": "UDP"}]}]}),
            ),
        ]
    }
}

pub fn probe_pod(name: &str, app: &str, node: &str, address: Ipv4Addr) -> Object {
    let serial = address.to_bits() as usize;
    Pod {
        serial,
        namespace: "probe",
        name,
        app,
        tier: "probe",
        node,
        address: Some(address.into()),
    }
    .object()
}

/// A policy by which the probe `server` admits these peers on a UDP port.
pub fn ingress_policy(name: &str, from: Value, port: u16) -> Object {
    let rules = json!({"ingress": [{"from": from, "ports": [{"port": port, "protocol": "UDP"}]}]});
    policy("probe", name, "server", rules)
}

/// A peer: the pods of these apps, in the policy's namespace.
pub fn apps(names: &[&str]) -> Value {
    match names {
        [name] => json!({"podSelector": {"matchLabels": {"app": name}}}),
        _ => {
            json!({"podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": names}]}})
        }
    }
}

fn host(address: Ipv4Addr) -> Value {
    json!({"ipBlock": {"cidr": format!("{address}/32")}})
}

fn policy(namespace: &str, name: &str, app: &str, mut spec: Value) -> Object {
    let types = [("ingress", "Ingress"), ("egress", "Egress")].into_iter();
    spec["policyTypes"] = types
        .filter(|(key, _)| spec.get(key).is_some())
        .map(|(_, name)| name)
        .collect();
    spec["podSelector"] = json!({"matchLabels": {"app": app}});
    let object = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": namespace, "name": name}, "spec": spec});
    Object::new(Kind::Policy, object)
}

fn namespace(name: &str, team: &str) -> Object {
    let metadata = json!({"name": name, "labels": {"kubernetes.io/metadata.name": name, "team": team}});
    Object::new(
        Kind::Namespace,
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pods_are_json_of_about_5_kb_with_addresses_of_their_own() {
        let pod = Load::STANDARD.pod(19_999);
        assert!(
            (4_700..5_500).contains(&pod.json.len()),
            "{} bytes",
            pod.json.len()
        );
        assert_eq!(
            serde_json::from_str::<Value>(&pod.json).expect("JSON")["spec"]["nodeName"],
            pod.node
        );

        let probes = [SERVER, CLIENT, PEER, STRANGER].map(IpAddr::from);
        let all: BTreeSet<_> = (0..150_000)
            .map(|index| Load::STANDARD.address(index))
            .chain(probes)
            .collect();
        assert_eq!(all.len(), 150_004);
    }
}
