//! An object as the API server sent it. It is decoded on its own, so that it can only fail alone.

use std::borrow::Cow;
use std::sync::OnceLock;

use fairlead_model::{FieldError, ObjectName, Uid};
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::decode;

#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub(super) struct Object {
    text: Box<RawValue>,
    /// Only the fields of [`Identity`]. Most items of a list are never asked for them.
    #[serde(skip)]
    identity: OnceLock<ObjectMeta>,
}

#[derive(Default, Deserialize)]
struct Identified {
    metadata: Identity,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    namespace: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
}

/// What the agent reads of any kind but Pod. The parser skips the rest at any depth, which matters since
/// any tenant can fill `managedFields` with what it likes.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct TrimmedObject {
    metadata: TrimmedMetadata,
    spec: Value,
    status: Value,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct TrimmedMetadata {
    namespace: Value,
    name: Value,
    uid: Value,
    resource_version: Value,
    labels: Value,
    owner_references: Value,
    deletion_timestamp: Value,
}

impl Object {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, FieldError> {
        // Keeping track of the path slows the parser, so that is left until there is an error to place.
        serde_json::from_str(self.text.get()).or_else(|_| {
            serde_path_to_error::deserialize(&*self.text)
                .map_err(|error| FieldError::new(error.path().to_string(), error.inner()))
        })
    }

    pub fn trimmed(&self) -> Result<Value, FieldError> {
        Ok(serde_json::json!(self.parse::<TrimmedObject>()?))
    }

    pub fn object_name(&self) -> ObjectName {
        ObjectName::new(&self.namespace().unwrap_or_default(), &self.name_any())
    }

    pub fn uid_or_name(&self) -> Uid {
        decode::uid_or_name(self.meta().uid.as_deref(), &self.object_name())
    }

    /// `namespace/name`, or the name alone if the kind has no namespace.
    pub fn display_name(&self) -> String {
        self.object_name().to_string().trim_start_matches('/').to_owned()
    }
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        self.identity.get_or_init(|| {
            let Identity {
                namespace,
                name,
                uid,
                resource_version,
            } = self.parse::<Identified>().unwrap_or_default().metadata;
            ObjectMeta {
                namespace,
                name,
                uid,
                resource_version,
                ..ObjectMeta::default()
            }
        })
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.meta();
        self.identity.get_mut().expect("`meta` has just filled it")
    }
}
