//! Kubernetes Events: how a fault reaches the person who runs `kubectl describe`.

use fairlead_model::digest::Digest;
use fairlead_model::{ObjectName, Uid, cluster_policy};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};

use super::{Cluster, ClusterError};

const MAX_MESSAGE: usize = 1024;
/// The API server takes the Events of cluster-scoped objects only here.
const DEFAULT_NAMESPACE: &str = "default";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Pod,
    Policy,
    ClusterPolicy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub subject: Subject,
    pub name: ObjectName,
    pub uid: Uid,
    pub reason: &'static str,
    pub message: String,
}

impl Cluster {
    /// The Event is named after its content, so that all nodes together report a fault once.
    pub async fn warn(&self, node: &str, warning: &Warning) -> Result<(), ClusterError> {
        let Warning {
            subject,
            name,
            uid,
            reason,
            message,
        } = warning;
        let (api_version, kind) = match subject {
            Subject::Pod => ("v1".into(), "Pod"),
            Subject::Policy => ("networking.k8s.io/v1".into(), "NetworkPolicy"),
            Subject::ClusterPolicy => (
                format!("{}/{}", cluster_policy::GROUP, cluster_policy::VERSIONS[0]),
                cluster_policy::KIND,
            ),
        };
        let namespace = (!name.is_cluster_scoped()).then_some(&*name.namespace);
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!(
                    "fairlead.{}",
                    Digest::of(&format!("{uid} {reason} {message}"))
                )),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(api_version),
                kind: Some(kind.into()),
                namespace: namespace.map(Into::into),
                name: Some(name.name.to_string()),
                uid: Some(uid.to_string()),
                ..ObjectReference::default()
            },
            type_: Some("Warning".into()),
            reason: Some((*reason).into()),
            message: Some(message[..message.floor_char_boundary(MAX_MESSAGE)].into()),
            source: Some(EventSource {
                component: Some("fairlead".into()),
                host: Some(node.into()),
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        match Api::namespaced(self.client.clone(), namespace.unwrap_or(DEFAULT_NAMESPACE))
            .create(&PostParams::default(), &event)
            .await
        {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(error) => Err(ClusterError::new(
                format!("cannot record an Event on {kind} {name}"),
                &error,
            )),
        }
    }
}
