//! The lists that we read, and how their objects become changes.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::network::{NetworkConfig, SubnetState};
use fairlead_model::pod::{Namespace, Node, PeerNode, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta, FieldError, ObjectName, Uid, cluster_policy, dns};
use kube::api::{ApiResource, GroupVersionKind};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::NETWORK_CONFIG_NAMESPACE;
use super::list::{List, Selection};
use super::object::Object;
use crate::decode::{self, pod::TrimmedPod};

/// A node's own pods should fit in one page, since the server may read every pod to answer for a second.
const PAGE_SIZE: u32 = 500;
/// A page is held three times while it is read, and pods are large.
const REMOTE_PODS_PAGE_SIZE: u32 = 250;
/// A Node is larger still, with its list of images.
const NODES_PAGE_SIZE: u32 = 100;

pub(super) fn node(client: &Client, node: Option<&str>) -> List<(), Node> {
    List {
        name: "nodes",
        selection: Selection {
            fields: named(node),
            ..all_namespaces(client, &resource("", "v1", "Node", "nodes"))
        },
        decode: |object| decode::node::decode(&object.trimmed()?),
        fail_closed: |_, _| None,
        key: |_| (),
        change: |delta| Change::Node(only(delta)),
    }
}

pub(super) fn peer_nodes(client: &Client) -> List<Arc<str>, PeerNode> {
    List {
        name: "peer-nodes",
        selection: Selection {
            page_size: NODES_PAGE_SIZE,
            ..node(client, None).selection
        },
        decode: |object| decode::node::decode_peer(&object.trimmed()?),
        fail_closed: |object, _| {
            let rest = object.trimmed().unwrap_or_default();
            Some(decode::node::unreadable_peer(&object.name_any(), &rest))
        },
        key: |object| object.name_any().into(),
        change: Change::Nodes,
    }
}

pub(super) fn network_config(
    client: &Client,
    node: Option<&str>,
) -> List<(), Result<NetworkConfig, FieldError>> {
    let name = "nodenetworkconfigs";
    List {
        name,
        selection: Selection {
            fields: named(node),
            ..azure_resource(client, "v1alpha", "NodeNetworkConfig", name)
        },
        decode: |object| Ok(decode::network_config::decode(&object.trimmed()?)),
        fail_closed: |_, error| Some(Err(error.clone())),
        key: |_| (),
        change: |delta| Change::NetworkConfig(only(delta)),
    }
}

/// Commands use this list, which fails on an invalid object. The agent is told of the error instead, and carries on.
pub(super) fn valid_network_configs(client: &Client, node: Option<&str>) -> List<(), NetworkConfig> {
    let List { name, selection, .. } = network_config(client, node);
    List {
        name,
        selection,
        decode: |object| decode::network_config::decode(&object.trimmed()?),
        fail_closed: |_, _| None,
        key: |_| (),
        change: |delta| Change::NetworkConfig(only(delta).map(Ok)),
    }
}

pub(super) fn subnet_states(client: &Client) -> List<String, SubnetState> {
    let name = "clustersubnetstates";
    List {
        name,
        selection: azure_resource(client, "v1alpha1", "ClusterSubnetState", name),
        decode: |object| decode::nnc_status::decode_subnet_state(&object.trimmed()?),
        fail_closed: |_, _| None,
        key: Object::name_any,
        change: Change::SubnetStates,
    }
}

pub(super) fn namespaces(client: &Client) -> List<Arc<str>, Namespace> {
    let name = "namespaces";
    List {
        name,
        selection: all_namespaces(client, &resource("", "v1", "Namespace", name)),
        decode: |object| decode::node::decode_namespace(&object.trimmed()?),
        // The labels of a namespace that is not known meet no Accept, and every Deny.
        fail_closed: |_, _| None,
        key: |object| object.name_any().into(),
        change: Change::Namespaces,
    }
}

pub(super) fn policies(client: &Client) -> List<ObjectName, NetworkPolicy> {
    let name = "networkpolicies";
    List {
        name,
        selection: all_namespaces(
            client,
            &resource("networking.k8s.io", "v1", "NetworkPolicy", name),
        ),
        decode: |object| decode::policy::decode(&object.trimmed()?),
        fail_closed: |object, error| {
            Some(decode::policy::unreadable(
                object.object_name(),
                object.uid_or_name(),
                error.clone(),
            ))
        },
        key: Object::object_name,
        change: Change::Policies,
    }
}

/// The objects stay JSON, so that they can be saved in a format that no change to the model alters.
pub(super) fn cluster_policies(client: &Client, version: &str) -> List<ObjectName, Value> {
    use cluster_policy::{GROUP, KIND, RESOURCE};

    fn with_spec(object: &Object, spec: Value) -> Value {
        json!({"metadata": {"name": object.name_any(), "uid": object.uid()}, "spec": spec})
    }
    List {
        name: RESOURCE,
        selection: Selection {
            has_changing_definition: true,
            ..all_namespaces(client, &resource(GROUP, version, KIND, RESOURCE))
        },
        decode: |object| Ok(with_spec(object, object.trimmed()?["spec"].take())),
        fail_closed: |object, _| Some(with_spec(object, Value::Null)),
        key: Object::object_name,
        change: cluster_policy_change,
    }
}

pub(super) fn cluster_policy_change(delta: Delta<ObjectName, Value>) -> Change {
    Change::ClusterPolicies(delta.map(|object| {
        decode::cluster_policy::decode(&object).unwrap_or_else(|error| {
            let metadata = &object["metadata"];
            let name = ObjectName::cluster_scoped(metadata["name"].as_str().unwrap_or_default());
            let uid = decode::uid_or_name(metadata["uid"].as_str(), &name);
            decode::cluster_policy::unreadable(&name, uid, error)
        })
    }))
}

/// The selector names one object, so RBAC can grant just that one.
pub(super) fn dns_service(client: &Client) -> List<(), BTreeSet<IpAddr>> {
    List {
        name: "dns-service",
        selection: Selection {
            namespace: Some(dns::NAMESPACE.into()),
            fields: named(Some(dns::SERVICE)),
            ..all_namespaces(client, &resource("", "v1", "Service", "services"))
        },
        decode: |object| decode::service::cluster_ips(&object.trimmed()?),
        // With no trusted resolver, no name allows anything.
        fail_closed: |_, _| None,
        key: |_| (),
        change: |delta| Change::DnsService(only(delta).unwrap_or_default()),
    }
}

pub(super) fn local_pods(client: &Client, node: &str) -> List<Uid, Pod> {
    List {
        name: "local-pods",
        selection: pods_where(client, format!("spec.nodeName={node}")),
        decode: |object| object.parse::<TrimmedPod>()?.decode(),
        fail_closed: unreadable_pod,
        key: Object::uid_or_name,
        change: Change::LocalPods,
    }
}

pub(super) fn local_pod(client: &Client, node: &str, pod: &ObjectName) -> List<Uid, Pod> {
    let fields = format!(
        "spec.nodeName={node},metadata.namespace={},metadata.name={}",
        pod.namespace, pod.name
    );
    List {
        name: "pods",
        selection: pods_where(client, fields),
        ..local_pods(client, node)
    }
}

/// Finished pods are no peers, and a cluster of Jobs has many.
pub(super) fn remote_pods(client: &Client, node: &str) -> List<Uid, Pod> {
    let fields = format!("spec.nodeName!={node},status.phase!=Succeeded,status.phase!=Failed");
    List {
        name: "remote-pods",
        selection: Selection {
            page_size: REMOTE_PODS_PAGE_SIZE,
            ..pods_where(client, fields)
        },
        // Only this node's addresses are of use.
        decode: |object| {
            Ok(Pod {
                host_addresses: Box::default(),
                ..object.parse::<TrimmedPod>()?.decode()?
            })
        },
        // A pod that is left out would escape every Deny.
        fail_closed: unreadable_pod,
        key: Object::uid_or_name,
        change: Change::RemotePods,
    }
}

/// The server sends a watch of one namespace only that namespace's events, so this one costs it little.
pub(super) fn dns_pods(client: &Client) -> List<Uid, Pod> {
    List {
        name: "dns-pods",
        selection: Selection {
            namespace: Some(dns::NAMESPACE.into()),
            labels: Some(dns::label_selector()),
            ..pods_where(client, String::new())
        },
        decode: |object| object.parse::<TrimmedPod>()?.decode(),
        fail_closed: |_, _| None,
        key: Object::uid_or_name,
        change: Change::DnsPods,
    }
}

/// Every object of a kind.
pub(super) fn all(client: &Client, api_version: &str, kind: &str, plural: &str) -> Selection {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    all_namespaces(client, &resource(group, version, kind, plural))
}

fn all_namespaces(client: &Client, resource: &ApiResource) -> Selection {
    Selection {
        client: client.clone(),
        resource: resource.clone(),
        namespace: None,
        fields: String::new(),
        labels: None,
        page_size: PAGE_SIZE,
        has_changing_definition: false,
    }
}

fn azure_resource(client: &Client, version: &str, kind: &str, plural: &str) -> Selection {
    let resource = resource("acn.azure.com", version, kind, plural);
    Selection {
        namespace: Some(NETWORK_CONFIG_NAMESPACE.into()),
        ..all_namespaces(client, &resource)
    }
}

fn unreadable_pod(object: &Object, _: &FieldError) -> Option<Pod> {
    let rest = object.trimmed().unwrap_or_default();
    Some(decode::pod::unreadable(
        object.object_name(),
        object.uid_or_name(),
        &rest,
    ))
}

fn pods_where(client: &Client, fields: String) -> Selection {
    Selection {
        fields,
        ..all_namespaces(client, &resource("", "v1", "Pod", "pods"))
    }
}

fn resource(group: &str, version: &str, kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}

fn named(name: Option<&str>) -> String {
    name.map(|name| format!("metadata.name={name}"))
        .unwrap_or_default()
}

/// The object of a list that has one at most.
fn only<T>(delta: Delta<(), T>) -> Option<T> {
    match delta {
        Delta::Put(object) => Some(object),
        Delta::Delete(()) => None,
        Delta::Replace(mut objects) => objects.pop(),
    }
}
