//! Pods. There are many and they are large, so only the fields in use are ever built.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_model::address::parse_address;
use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_model::{FieldError, ObjectName, Uid};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::field::Field;

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct TrimmedPod {
    #[serde(default, deserialize_with = "trimmed_metadata")]
    pub metadata: ObjectMeta,
    spec: Option<Spec>,
    status: Option<Status>,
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
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a mapping with the key ip")]
struct Address {
    ip: Option<String>,
}

/// `kube` wants an `ObjectMeta`; this one has no managed fields, and one annotation at most.
fn trimmed_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", expecting = "a mapping")]
    struct Metadata {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, Option<String>>>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        annotations: Option<Annotations>,
    }
    #[derive(Deserialize)]
    #[serde(expecting = "a mapping")]
    struct Annotations {
        #[serde(rename = "kubernetes.io/config.mirror")]
        mirror: Option<String>,
    }
    let metadata = Metadata::deserialize(deserializer)?;
    let labels = metadata.labels.into_iter().flatten().map(|(key, value)| (key, value.unwrap_or_default()));
    Ok(ObjectMeta {
        name: metadata.name,
        namespace: metadata.namespace,
        uid: metadata.uid,
        resource_version: metadata.resource_version,
        labels: Some(labels.collect()),
        creation_timestamp: metadata.creation_timestamp,
        deletion_timestamp: metadata.deletion_timestamp,
        annotations: (metadata.annotations.and_then(|annotations| annotations.mirror))
            .map(|uid| [(MIRROR_ANNOTATION.into(), uid)].into()),
        ..ObjectMeta::default()
    })
}

pub(crate) fn decode(object: &Value) -> Result<Pod, FieldError> {
    trim(&Field::root(object))?.try_into()
}

pub(super) fn from_template(template: &Field<'_>, name: &ObjectName) -> Result<Pod, FieldError> {
    let mut trimmed = trim(template)?;
    (trimmed.metadata.namespace, trimmed.metadata.name) =
        (Some(name.namespace.to_string()), Some(name.name.to_string()));
    trimmed.try_into()
}

fn trim(pod: &Field<'_>) -> Result<TrimmedPod, FieldError> {
    serde_path_to_error::deserialize(pod.value())
        .map_err(|error| pod.error_at(&error.path().to_string(), error.inner()))
}

impl TryFrom<TrimmedPod> for Pod {
    type Error = FieldError;

    fn try_from(pod: TrimmedPod) -> Result<Self, FieldError> {
        let (metadata, spec, status) =
            (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let name = super::object_name(metadata.namespace.as_deref(), metadata.name.as_deref())?;
        let sidecars = (spec.init_containers.into_iter().flatten())
            .filter(|container| container.restart_policy.as_deref() == Some("Always"));
        let named_ports = (spec.containers.into_iter().flatten().chain(sidecars))
            .flat_map(|container| container.ports.unwrap_or_default())
            .filter(|port| port.container_port > 0)
            .filter_map(|port| {
                let name =
                    PortName { name: port.name?.into(), protocol: port.protocol.unwrap_or(Protocol::Tcp) };
                Some((name, port.container_port))
            });
        Ok(Self {
            uid: super::uid_or_name(metadata.uid.as_deref(), &name),
            name,
            labels: metadata.labels.into_iter().flatten().collect(),
            node: spec.node_name.filter(|node| !node.is_empty()).map(Into::into),
            addresses: addresses("status.podIP", status.pod_ip, status.pod_ips)?,
            // Only a stand-in for the Node's, and stored unchecked: no reason to leave the pod out.
            host_addresses: addresses("status.hostIP", status.host_ip, status.host_ips).unwrap_or_default(),
            named_ports: named_ports.collect(),
            host_network: spec.host_network.unwrap_or_default(),
            lifecycle: match status.phase.as_deref() {
                Some("Succeeded" | "Failed") => Lifecycle::Finished,
                _ if metadata.deletion_timestamp.is_some() => Lifecycle::Terminating,
                _ => Lifecycle::Active,
            },
            created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            mirror_of: metadata.annotations.and_then(|all| Some(Uid::new(all.get(MIRROR_ANNOTATION)?))),
        })
    }
}

fn addresses(
    field: &str,
    first: Option<String>,
    all: Option<Vec<Address>>,
) -> Result<Box<[IpAddr]>, FieldError> {
    let listed = all.into_iter().flatten().enumerate().map(|(index, entry)| (Some(index), entry.ip));
    let mut addresses = Vec::new();
    for (index, text) in [(None, first)].into_iter().chain(listed) {
        let Some(text) = text.filter(|text| !text.is_empty()) else { continue };
        let path = || index.map_or(field.to_owned(), |index| format!("{field}s[{index}].ip"));
        let address = parse_address(&text).map_err(|cause| FieldError::new(path(), cause))?;
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses.into())
}
