//! One tenant's large policies, in the namespace `tenant`. Its first pod is `web`, on our node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use crate::load::{Kind, NODE, Object, apps};
use crate::pod::Pod;

const NAMESPACE: &str = "tenant";
/// Above the serial numbers of a load's own pods.
const FIRST_SERIAL: usize = 1 << 41;
/// Every shape lets `web` send to this UDP port of the address [`MARKER`], by the last of its objects.
pub const MARKER_PORT: u16 = 9;
pub const MARKER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 9);
pub const WEB: Ipv4Addr = Ipv4Addr::new(198, 19, 200, 0);

/// What there is much of.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// Policies on one pod, each with a selector and a port of its own.
    Policies,
    /// Selectors in one rule, each of which matches a pod.
    Selectors,
    /// As many selectors as named ports, in one egress rule.
    NamedPorts,
    Excepts,
    /// Pods with a policy of their own, which all share 100 rules.
    DistinctPods,
    /// Rules that 250 distinct pods share.
    SharedRules,
    /// Rules whose selectors each match every pod of the cluster.
    WideSelectors,
}

impl Shape {
    pub fn name(self) -> &'static str {
        match self {
            Self::Policies => "policies on one pod",
            Self::Selectors => "selectors",
            Self::NamedPorts => "selectors and named ports",
            Self::Excepts => "IPv6 excepts",
            Self::DistinctPods => "distinct pods",
            Self::SharedRules => "rules shared by distinct pods",
            Self::WideSelectors => "selectors of every pod",
        }
    }

    /// Returns the namespace and its pods.
    pub fn pods(self, count: usize) -> Vec<Object> {
        let (local, remote) = match self {
            Self::Policies | Self::Selectors => (0, count),
            Self::NamedPorts | Self::Excepts | Self::WideSelectors => (0, 0),
            Self::DistinctPods => (count, 0),
            Self::SharedRules => (DISTINCT_PODS, 0),
        };
        let metadata = json!({"name": NAMESPACE, "labels": {"kubernetes.io/metadata.name": NAMESPACE}});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        let node = if local > 0 { NODE } else { "node-0" };
        let others = (0..local + remote).map(|n| pod(n + 1, &format!("app-{n}"), node));
        let first = [Object::new(Kind::Namespace, namespace), pod(0, "web", NODE)];
        first.into_iter().chain(others).collect()
    }

    pub fn policies(self, count: usize) -> Vec<Object> {
        let app = |n: usize| apps(&[&format!("app-{n}")]);
        let port = |n: usize| json!([{"port": 1000 + n}]);
        let to_block =
            |n: usize| json!({"to": [{"ipBlock": {"cidr": "203.0.113.0/24"}}], "ports": port(2 * n)});
        let of_distinct_pods = |pods: usize, shared: usize| {
            let own = (0..pods).map(|n| policy(&format!("own-{n}"), app(n), vec![to_block(shared + n)]));
            (own.collect(), (0..shared).map(to_block).collect())
        };
        let (mut policies, mut rules): (Vec<_>, Vec<_>) = match self {
            Self::Policies => {
                let rule = |n| vec![json!({"to": [app(n)], "ports": port(n)})];
                let policies = (0..count).map(|n| policy(&format!("p-{n}"), apps(&["web"]), rule(n)));
                (policies.collect(), Vec::new())
            }
            Self::Selectors => (
                Vec::new(),
                vec![json!({"to": list(count, app), "ports": port(0)})],
            ),
            Self::NamedPorts => {
                let names = list(count, |n| json!({"port": format!("port-{n}")}));
                (Vec::new(), vec![json!({"to": list(count, app), "ports": names})])
            }
            Self::Excepts => {
                let except = |n: usize| Ipv6Addr::from_bits((0x2001_0db8 << 96) + ((n as u128) << 72) + 1);
                let except = list(count, |n| format!("{}/128", except(n)).into());
                let block = json!({"ipBlock": {"cidr": "2001:db8::/32", "except": except}});
                (Vec::new(), vec![json!({"to": [block]})])
            }
            Self::DistinctPods => of_distinct_pods(count, 100),
            Self::SharedRules => of_distinct_pods(DISTINCT_PODS, count),
            Self::WideSelectors => {
                let rule = |n| {
                    let absent = json!([{"key": format!("absent-{n}"), "operator": "DoesNotExist"}]);
                    let peer = json!({"namespaceSelector": {}, "podSelector": {"matchExpressions": absent}});
                    json!({"to": [peer], "ports": port(n)})
                };
                (Vec::new(), (0..count).map(rule).collect())
            }
        };
        rules.push(json!({"to": [{"ipBlock": {"cidr": format!("{MARKER}/32")}}],
            "ports": [{"port": MARKER_PORT, "protocol": "UDP"}]}));
        policies.push(policy("large", json!({"podSelector": {}}), rules));
        policies
    }
}

const DISTINCT_PODS: usize = 250;

/// A policy with no rules for every pod of a namespace.
pub fn deny_all(namespace: &str) -> Object {
    let spec = json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]});
    object(namespace, "deny-all", spec)
}

fn list(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn pod(number: usize, app: &str, node: &str) -> Object {
    Pod {
        serial: FIRST_SERIAL + number,
        namespace: NAMESPACE,
        name: app,
        app,
        tier: "tenant",
        node,
        address: Some(IpAddr::V4(Ipv4Addr::from_bits(WEB.to_bits() + number as u32))),
    }
    .object()
}

/// `spec` has only the `podSelector`.
fn policy(name: &str, mut spec: Value, egress: Vec<Value>) -> Object {
    spec["policyTypes"] = json!(["Egress"]);
    spec["egress"] = egress.into();
    object(NAMESPACE, name, spec)
}

fn object(namespace: &str, name: &str, spec: Value) -> Object {
    let metadata = json!({"namespace": namespace, "name": name});
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec});
    Object::new(Kind::Policy, policy)
}
