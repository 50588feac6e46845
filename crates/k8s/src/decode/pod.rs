//! Pods. There are many and they are large, so only the fields in use are ever built.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::parse_address;
use fairlead_model::labels::Labels;
use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_model::{FieldError, ObjectName, Uid, dns};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::field::Field;

#[derive(Clone, Debug, Deserialize)]
pub struct TrimmedPod {
    #[serde(default)]
    metadata: Metadata,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    labels: Option<BTreeMap<String, Option<String>>>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    annotations: Option<Annotations>,
    owner_references: Option<Vec<Owner>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a mapping")]
struct Owner {
    kind: Option<String>,
    name: Option<String>,
    controller: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a mapping")]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Spec {
    node_name: Option<String>,
    host_network: Option<bool>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Container {
    restart_policy: Option<String>,
    ports: Option<Vec<ContainerPort>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct ContainerPort {
    name: Option<String>,
    #[serde(default)]
    container_port: u16,
    protocol: Option<Protocol>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(expecting = "a mapping")]
struct Status {
    phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<Address>>,
    #[serde(rename = "hostIP")]
    host_ip: Option<String>,
    #[serde(rename = "hostIPs")]
    host_ips: Option<Vec<Address>>,
    #[serde(rename = "containerStatuses")]
    containers: Option<Vec<ContainerStatus>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a mapping")]
struct ContainerStatus {
    state: Option<ContainerState>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a mapping")]
struct ContainerState {
    running: Option<Running>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Running {
    started_at: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a mapping with the key ip")]
struct Address {
    ip: Option<String>,
}

pub fn decode(object: &Value) -> Result<Pod, FieldError> {
    trim(&Field::root(object))?.decode()
}

/// What stands in for a pod that cannot be read, with those of its IP addresses that can.
pub fn unreadable(name: ObjectName, uid: Uid, object: &Value) -> Pod {
    let status = &object["status"];
    let listed = status["podIPs"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|entry| &entry["ip"]);
    let texts = listed.chain([&status["podIP"]]).filter_map(Value::as_str);
    let addresses: BTreeSet<_> = texts.filter_map(|text| parse_address(text).ok()).collect();
    let is_finished = matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"));
    Pod {
        addresses: addresses.into_iter().collect(),
        // Isolating such a pod would cut off the node.
        host_network: object["spec"]["hostNetwork"] == true
            || (status["podIP"].is_string() && status["podIP"] == status["hostIP"]),
        lifecycle: if is_finished {
            Lifecycle::Finished
        } else {
            Lifecycle::Active
        },
        is_unreadable: true,
        ..Pod::planned(uid, name, Labels::default())
    }
}

pub fn from_template(template: &Field<'_>, name: &ObjectName) -> Result<Pod, FieldError> {
    let mut trimmed = trim(template)?;
    (trimmed.metadata.namespace, trimmed.metadata.name) =
        (Some(name.namespace.to_string()), Some(name.name.to_string()));
    trimmed.decode()
}

fn trim(pod: &Field<'_>) -> Result<TrimmedPod, FieldError> {
    serde_path_to_error::deserialize(pod.value())
        .map_err(|error| pod.error_at(&error.path().to_string(), error.inner()))
}

impl TrimmedPod {
    pub fn decode(&self) -> Result<Pod, FieldError> {
        let (no_spec, no_status) = Default::default();
        let metadata = &self.metadata;
        let spec = self.spec.as_ref().unwrap_or(&no_spec);
        let status = self.status.as_ref().unwrap_or(&no_status);
        let name = super::object_name(metadata.namespace.as_deref(), metadata.name.as_deref())?;
        let sidecars = (spec.init_containers.iter().flatten())
            .filter(|container| container.restart_policy.as_deref() == Some("Always"));
        let is_system = *name.namespace == *dns::NAMESPACE;
        let named_ports = (spec.containers.iter().flatten().chain(sidecars))
            .flat_map(|container| container.ports.iter().flatten())
            .filter(|port| port.container_port > 0)
            .filter_map(|port| {
                let protocol = port.protocol.unwrap_or(Protocol::Tcp);
                // A DNS pod's port must be known even if it has no name. No policy can give the empty one.
                let may_be_dns = is_system && protocol == Protocol::Udp;
                Some((
                    PortName {
                        name: port.name.as_deref().or(may_be_dns.then_some(""))?.into(),
                        protocol,
                    },
                    port.container_port,
                ))
            });
        let labels = metadata.labels.iter().flatten();
        Ok(Pod {
            uid: super::uid_or_name(metadata.uid.as_deref(), &name),
            name,
            labels: labels
                .map(|(key, value)| (&**key, value.as_deref().unwrap_or_default()))
                .collect(),
            controller: metadata.owner_references.iter().flatten().find_map(controller),
            node: spec
                .node_name
                .as_deref()
                .filter(|node| !node.is_empty())
                .map(Into::into),
            addresses: addresses("status.podIP", &status.pod_ip, &status.pod_ips)?,
            // These are only a fallback for the Node's addresses, so an invalid one does not fail the pod.
            host_addresses: addresses("status.hostIP", &status.host_ip, &status.host_ips).unwrap_or_default(),
            named_ports: named_ports.collect(),
            host_network: spec.host_network.unwrap_or_default(),
            lifecycle: match status.phase.as_deref() {
                Some("Succeeded" | "Failed") => Lifecycle::Finished,
                _ if metadata.deletion_timestamp.is_some() => Lifecycle::Terminating,
                _ => Lifecycle::Active,
            },
            created: metadata
                .creation_timestamp
                .as_ref()
                .map_or(0, |time| time.0.as_second()),
            mirror_of: metadata
                .annotations
                .as_ref()
                .and_then(|all| all.mirror.as_deref())
                .map(Uid::new),
            running_since: (status.containers.as_deref())
                .filter(|_| spec.host_network == Some(true))
                .and_then(running_since),
            is_unreadable: false,
        })
    }
}

/// A static pod is owned by its Node, which is no workload.
fn controller(owner: &Owner) -> Option<Arc<str>> {
    let (kind, name) = owner.kind.as_ref().zip(owner.name.as_ref())?;
    (owner.controller == Some(true) && kind != "Node").then(|| format!("{kind}/{name}").into())
}

/// The phase is not enough, because a crash-looping pod is `Running` too.
fn running_since(containers: &[ContainerStatus]) -> Option<i64> {
    let started = |container: &ContainerStatus| {
        container
            .state
            .as_ref()?
            .running
            .as_ref()?
            .started_at
            .as_ref()?
            .parse::<Timestamp>()
            .ok()
    };
    let starts: Vec<_> = containers.iter().map(started).collect::<Option<_>>()?;
    starts.into_iter().max().map(Timestamp::as_second)
}

fn addresses(
    field: &str,
    first: &Option<String>,
    all: &Option<Vec<Address>>,
) -> Result<Box<[IpAddr]>, FieldError> {
    let listed = all
        .iter()
        .flatten()
        .enumerate()
        .map(|(index, entry)| (Some(index), &entry.ip));
    let mut addresses = Vec::new();
    for (index, text) in [(None, first)].into_iter().chain(listed) {
        let Some(text) = text.as_deref().filter(|text| !text.is_empty()) else {
            continue;
        };
        let path = || index.map_or(field.to_owned(), |index| format!("{field}s[{index}].ip"));
        let address = parse_address(text).map_err(|cause| FieldError::new(path(), cause))?;
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_port_of_a_dns_pod_is_known_without_a_name() {
        let ports = json!([{"containerPort": 9153}, {"containerPort": 1053, "protocol": "UDP"}]);
        let in_namespace = |namespace| {
            let metadata = json!({"namespace": namespace, "name": "coredns"});
            decode(&json!({"metadata": metadata, "spec": {"containers": [{"ports": ports}]}})).unwrap()
        };
        assert_eq!(dns::port_of(&in_namespace("kube-system"), Protocol::Tcp), 1053);
        assert!(in_namespace("shop").named_ports.is_empty());
    }
}
