//! A list of objects: which they are, how they are decoded, and reading them once.

use std::error::Error;
use std::time::Duration;

use fairlead_model::{Change, Delta, FieldError};
use kube::api::{ApiResource, ListParams};
use kube::client::retry::RetryPolicy;
use kube::{Api, Client};
use tower::retry::Retry;
use tower::{BoxError, service_fn};

use super::ClusterError;
use super::object::Object;
use crate::with_causes;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRIES: u32 = 5;

/// The objects of one kind that a field selector and a label selector match.
#[derive(Clone)]
pub(super) struct Selection {
    pub client: Client,
    pub resource: ApiResource,
    pub namespace: Option<String>,
    pub fields: String,
    pub labels: Option<String>,
    pub page_size: u32,
    /// The kind's definition may be replaced, which closes the watch and changes objects with no event. So each
    /// reconnect is a relist. The definition may also go, so the watch ends when the server refuses it.
    pub has_changing_definition: bool,
}

/// Objects that decode to `T`, keyed by `K`.
pub(super) struct List<K, T> {
    pub name: &'static str,
    pub selection: Selection,
    pub decode: fn(&Object) -> Result<T, FieldError>,
    /// What takes the place of an object that cannot be decoded. With `None`, it counts as deleted.
    pub fail_closed: fn(&Object, &FieldError) -> Option<T>,
    /// It reads only the object's identity, so a deletion needs no decoding.
    pub key: fn(&Object) -> K,
    pub change: fn(Delta<K, T>) -> Change,
}

impl Selection {
    pub fn api(&self, client: &Client) -> Api<Object> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &self.resource),
            None => Api::all_with(client.clone(), &self.resource),
        }
    }

    pub fn field_selector(&self) -> Option<String> {
        Some(self.fields.clone()).filter(|fields| !fields.is_empty())
    }

    /// One consistent list, page by page. Like kubectl, it sits out a brief spell of throttling.
    pub async fn each(&self, mut take: impl FnMut(Object)) -> Result<(), kube::Error> {
        let api = self.api(&retrying(&self.client)?);
        let mut params = ListParams {
            field_selector: self.field_selector(),
            label_selector: self.labels.clone(),
            ..Default::default()
        }
        .limit(self.page_size);
        loop {
            let page = api.list(&params).await?;
            page.items.into_iter().for_each(&mut take);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }
}

impl<K, T> List<K, T> {
    /// One complete list, which fails if any object in it does.
    pub async fn fetch(&self) -> Result<Vec<T>, ClusterError> {
        let failed = |cause| ClusterError(format!("cannot list {}: {cause}", self.name));
        let mut listed = Vec::new();
        let decode = |object: &Object| {
            (self.decode)(object).map_err(|error| format!("{}: {error}", object.display_name()))
        };
        let outcome = self.selection.each(|object| listed.push(decode(&object))).await;
        outcome.map_err(|error| failed(describe(&error)))?;
        listed.into_iter().collect::<Result<_, _>>().map_err(failed)
    }
}

/// Whether the server has no such resource, or does not let us read it.
pub(super) fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 403 | 404))
}

/// What to tell the operator.
pub(super) fn describe(error: &kube::Error) -> String {
    let status = match error {
        kube::Error::Api(status) => status,
        // Each layer of the HTTP stack adds its name, and only the last says what happened.
        kube::Error::Service(_) | kube::Error::ReadEvents(_) => {
            let causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            return format!("the connection to the API server failed: {cause}");
        }
        error => return with_causes(error),
    };
    let hint = if status.code == 404 {
        "; is its CustomResourceDefinition installed?"
    } else {
        ""
    };
    format!(
        "the API server answered {}: {}{hint}",
        status.code,
        status.message.trim()
    )
}

fn retrying(client: &Client) -> Result<Client, kube::Error> {
    let policy = RetryPolicy::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY, MAX_RETRIES, true)
        .map_err(|error| kube::Error::Service(error.into()))?;
    let inner = client.clone();
    let send = service_fn(move |request| {
        let inner = inner.clone();
        async move { inner.send(request).await.map_err(BoxError::from) }
    });
    Ok(Client::new(Retry::new(policy, send), client.default_namespace()))
}
