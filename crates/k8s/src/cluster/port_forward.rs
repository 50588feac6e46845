//! HTTP requests to an agent's query port, through the API server's port forwarding.

use std::io::Read;
use std::time::Duration;

use flate2::read::GzDecoder;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::Request;
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, HOST};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::Portforwarder;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Cluster;
use super::list::describe;
use crate::with_causes;

/// A full record with the largest labels takes a third of this.
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// The kubelet's reason for a closed stream comes on a channel of its own.
const REASON_TIMEOUT: Duration = Duration::from_millis(500);

/// Why a node gave no answer. The messages name no node, so that nodes can be grouped by them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AgentError {
    #[error("no agent is on the node")]
    NoAgent,
    #[error("the agent is not running ({0})")]
    NotRunning(String),
    #[error("the agent is too old: it has no --query-address, so upgrade the chart")]
    TooOld,
    #[error("forbidden: you need get and create on pods/portforward in the namespace {0}")]
    Forbidden(String),
    #[error("timed out after {0:?}")]
    Timeout(Duration),
    #[error("nothing listens on the query port {0}; see the agent's log")]
    Refused(u16),
    #[error("the query port gave no agent's answer, so another program may have it: {0}")]
    Unreadable(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueryPort {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) port: u16,
}

/// It keeps its stream open, so only the first request costs the API server a call.
pub struct AgentClient {
    pods: Api<Pod>,
    address: QueryPort,
    stream: Option<Stream>,
}

/// An answer as it arrived. Decoding is apart, so that it does not count against a timeout.
pub struct Reply {
    body: Bytes,
    is_gzip: bool,
}

struct Stream {
    forwarder: Portforwarder,
    requests: SendRequest<Empty<Bytes>>,
}

impl Cluster {
    pub fn agent_client(&self, address: QueryPort) -> AgentClient {
        AgentClient {
            pods: Api::namespaced(self.client.clone(), &address.namespace),
            address,
            stream: None,
        }
    }
}

impl AgentClient {
    pub async fn get(&mut self, path: &str, limit: Duration) -> Result<Reply, AgentError> {
        let attempts = async {
            // The API server and the kubelet end old streams, which says nothing of the agent.
            if let Some(stream) = self.stream.take()
                && let Ok(reply) = self.get_on(stream, path).await
            {
                return Ok(reply);
            }
            let stream = self.open().await?;
            self.get_on(stream, path).await
        };
        (timeout(limit, attempts).await).unwrap_or(Err(AgentError::Timeout(limit)))
    }

    async fn open(&self) -> Result<Stream, AgentError> {
        let QueryPort { namespace, pod, port } = &self.address;
        let forwarded = self.pods.portforward(pod, &[*port]).await;
        let mut forwarder = forwarded.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 403 => AgentError::Forbidden(namespace.clone()),
            kube::Error::Api(status) if status.code == 404 => {
                AgentError::NotRunning("its pod is gone".into())
            }
            error => AgentError::Failed(describe(&error)),
        })?;
        let bytes = forwarder.take_stream(*port).expect("the port was asked for");
        let handshake = http1::handshake(TokioIo::new(bytes)).await;
        let (requests, connection) = handshake.map_err(|error| failed(&error))?;
        tokio::spawn(connection);
        Ok(Stream { forwarder, requests })
    }

    async fn get_on(&mut self, mut stream: Stream, path: &str) -> Result<Reply, AgentError> {
        let port = self.address.port;
        let error = match stream.get(path).await {
            Ok(reply) => {
                self.stream = Some(stream);
                return Ok(reply);
            }
            Err(error @ AgentError::Failed(_)) => error,
            Err(error) => return Err(error),
        };
        let Some(reason) = stream.forwarder.take_error(port) else {
            return Err(error);
        };
        Err(match timeout(REASON_TIMEOUT, reason).await {
            Ok(Some(reason)) if reason.contains("refused") => AgentError::Refused(port),
            Ok(Some(reason)) => AgentError::Failed(reason),
            Ok(None) | Err(_) => error,
        })
    }
}

impl Stream {
    async fn get(&mut self, path: &str) -> Result<Reply, AgentError> {
        let request = Request::get(path)
            .header(HOST, "localhost")
            .header(ACCEPT_ENCODING, "gzip");
        let request = request.body(Empty::new()).map_err(|error| failed(&error))?;
        self.requests.ready().await.map_err(|error| failed(&error))?;
        let response = self.requests.send_request(request).await;
        let (head, body) = response.map_err(|error| failed(&error))?.into_parts();
        if head.status.is_server_error() {
            return Err(AgentError::NotRunning(format!("it answered {}", head.status)));
        }
        if !head.status.is_success() {
            return Err(AgentError::Unreadable(head.status.to_string()));
        }
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
        Ok(Reply {
            body: body.map_err(|error| failed(&*error))?.to_bytes(),
            is_gzip: head.headers.contains_key(CONTENT_ENCODING),
        })
    }
}

impl Drop for Stream {
    /// The forwarder's task would wait for ever for a node that is down to close the stream.
    fn drop(&mut self) {
        self.forwarder.abort();
    }
}

impl Reply {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, AgentError> {
        let unreadable = |error: &dyn std::error::Error| AgentError::Unreadable(error.to_string());
        let mut text = String::new();
        let read = if self.is_gzip {
            (GzDecoder::new(&*self.body).take(MAX_ANSWER_BYTES as u64)).read_to_string(&mut text)
        } else {
            (&*self.body).read_to_string(&mut text)
        };
        read.map_err(|error| unreadable(&error))?;
        serde_json::from_str(&text).map_err(|error| unreadable(&error))
    }
}

fn failed(error: &dyn std::error::Error) -> AgentError {
    AgentError::Failed(format!("the forwarded connection failed: {}", with_causes(error)))
}
