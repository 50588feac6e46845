//! The lists that we read, and how their objects become changes.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use fairlead_model::network::NetworkConfig;
use fairlead_model::pod::{Namespace, Node, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{Change, Delta, FieldError, ObjectName, Uid};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::NETWORK_CONFIG_NAMESPACE;
use crate::decode::{self, pod::TrimmedPod};
use crate::manifests::Kind;

const PAGE: u32 = 500;

pub(super) trait Wire:
    Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + 'static
{
}

impl Wire for DynamicObject {}
impl Wire for TrimmedPod {}

/// Objects of wire type `W` that decode to `T`, keyed by `K`.
pub(super) struct List<W, K, T> {
    pub name: &'static str,
    pub api: Api<W>,
    pub fields: String,
    pub decode: fn(W) -> Result<T, FieldError>,
    pub key: fn(T) -> K,
    pub change: fn(Delta<K, T>) -> Change,
}

pub(super) fn node(client: &Client, node: Option<&str>) -> List<DynamicObject, (), Node> {
    List {
        name: "nodes",
        api: Api::all_with(client.clone(), &resource("", "v1", "Node", "nodes")),
        fields: named(node),
        decode: |object| decode::node::decode(&value(object)?),
        key: drop,
        change: |delta| Change::Node(only(delta)),
    }
}

pub(super) fn network_config(
    client: &Client,
    node: Option<&str>,
) -> List<DynamicObject, (), Result<NetworkConfig, FieldError>> {
    let resource = resource("acn.azure.com", "v1alpha", "NodeNetworkConfig", "nodenetworkconfigs");
    List {
        name: "nodenetworkconfigs",
        api: Api::namespaced_with(client.clone(), NETWORK_CONFIG_NAMESPACE, &resource),
        fields: named(node),
        decode: |object| Ok(decode::network_config::decode(&value(object)?)),
        key: drop,
        change: |delta| Change::NetworkConfig(only(delta)),
    }
}

/// For a command, which fails on a faulty one; the agent is told of the fault, and carries on.
pub(super) fn valid_network_configs(
    client: &Client,
    node: Option<&str>,
) -> List<DynamicObject, (), NetworkConfig> {
    let List { name, api, fields, .. } = network_config(client, node);
    List {
        name,
        api,
        fields,
        decode: |object| decode::network_config::decode(&value(object)?),
        key: drop,
        change: |delta| Change::NetworkConfig(only(delta).map(Ok)),
    }
}

pub(super) fn namespaces(client: &Client) -> List<DynamicObject, Arc<str>, Namespace> {
    List {
        name: "namespaces",
        api: Api::all_with(client.clone(), &resource("", "v1", "Namespace", "namespaces")),
        fields: String::new(),
        decode: |object| decode::node::decode_namespace(&value(object)?),
        key: |namespace| namespace.name,
        change: Change::Namespaces,
    }
}

pub(super) fn policies(client: &Client) -> List<DynamicObject, ObjectName, NetworkPolicy> {
    List {
        name: "networkpolicies",
        api: Api::all_with(
            client.clone(),
            &resource("networking.k8s.io", "v1", "NetworkPolicy", "networkpolicies"),
        ),
        fields: String::new(),
        decode: |object| decode::policy::decode(&value(object)?),
        key: |policy| policy.name,
        change: Change::Policies,
    }
}

pub(super) fn local_pods(client: &Client, node: &str) -> List<TrimmedPod, Uid, Pod> {
    List {
        name: "local-pods",
        fields: format!("spec.nodeName={node}"),
        change: Change::LocalPods,
        ..pods(client)
    }
}

pub(super) fn local_pod(client: &Client, node: &str, pod: &ObjectName) -> List<TrimmedPod, Uid, Pod> {
    let fields =
        format!("spec.nodeName={node},metadata.namespace={},metadata.name={}", pod.namespace, pod.name);
    List { fields, ..pods(client) }
}

/// Finished pods are no peers, and a cluster of Jobs has many.
pub(super) fn remote_pods(client: &Client, node: &str) -> List<TrimmedPod, Uid, Pod> {
    let fields = format!("spec.nodeName!={node},status.phase!=Succeeded,status.phase!=Failed");
    List { name: "remote-pods", fields, ..pods(client) }
}

fn pods(client: &Client) -> List<TrimmedPod, Uid, Pod> {
    List {
        name: "pods",
        api: Api::all_with(client.clone(), &resource("", "v1", "Pod", "pods")),
        fields: String::new(),
        decode: Pod::try_from,
        key: |pod| pod.uid,
        change: Change::RemotePods,
    }
}

/// Passes on every object of a kind, undecoded, a page at a time.
pub(super) async fn each(
    client: &Client,
    kind: Kind,
    mut take: impl FnMut(Value),
) -> Result<(), kube::Error> {
    let (group, version) = kind.api_version.split_once('/').unwrap_or(("", kind.api_version));
    let api: Api<DynamicObject> =
        Api::all_with(client.clone(), &resource(group, version, kind.name, &kind.plural()));
    let mut page = ListParams::default().limit(PAGE);
    loop {
        let list = api.list(&page).await?;
        for object in list.items {
            take(serde_json::to_value(object).map_err(kube::Error::SerdeError)?);
        }
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(());
        }
    }
}

fn resource(group: &str, version: &str, kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}

fn named(name: Option<&str>) -> String {
    name.map(|name| format!("metadata.name={name}")).unwrap_or_default()
}

fn value(object: DynamicObject) -> Result<Value, FieldError> {
    serde_json::to_value(object).map_err(|error| FieldError::new("metadata", error))
}

/// The object of a list that has one at most.
fn only<T>(delta: Delta<(), T>) -> Option<T> {
    match delta {
        Delta::Put(object) => Some(object),
        Delta::Delete(()) => None,
        Delta::Replace(mut objects) => objects.pop(),
    }
}

impl Resource for TrimmedPod {
    type DynamicType = ApiResource;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
