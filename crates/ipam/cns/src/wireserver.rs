//! The client of the wireserver, on Azure's host. It reads the node's primary interface, and the version of each
//! network container that the host has programmed. It uses no proxy and follows no redirect.

use std::collections::BTreeMap;
use std::error::Error;
use std::iter;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::FieldError;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::http::uri::Authority;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::TokioExecutor;
use ipnet::IpNet;
use serde::Deserialize;

use crate::go::{self, Fields, JsonError, Struct};

const INTERFACES_PATH: &str = "/machine/plugins?comp=nmagent&type=getinterfaceinfov1";
const VERSIONS_PATH: &str =
    "/machine/plugins?comp=nmagent&type=NetworkManagement%2Finterfaces%2Fapi-version%2F2";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Wireserver {
    address: String,
    timeout: Duration,
}

/// The node's primary interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostInterface {
    pub address: IpAddr,
    pub subnet: IpNet,
    pub gateway: IpAddr,
}

#[derive(Debug, thiserror::Error)]
#[error("the wireserver at {address} {failure}")]
pub struct WireserverError {
    pub address: String,
    pub failure: Failure,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot be reached: {}", root_cause(&**.0))]
    Unreachable(Box<dyn Error + Send + Sync>),
    #[error("gave no answer within {0:?}")]
    TimedOut(Duration),
    #[error("broke off its answer: {}", root_cause(&**.0))]
    Interrupted(Box<dyn Error + Send + Sync>),
    #[error("answered with status {0}")]
    Status(String),
    #[error("answered with more than {MAX_REPLY_BYTES} bytes")]
    TooLarge,
    #[error("gave an answer that cannot be read: {0}")]
    InvalidReply(#[from] ReplyError),
}

#[derive(Debug, thiserror::Error)]
pub enum ReplyError {
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error("httpStatusCode is missing")]
    NoStatusCode,
    #[error("not XML: {0}")]
    Xml(#[from] quick_xml::DeError),
    #[error("it names no primary interface with a primary address")]
    NoPrimaryAddress,
    #[error(transparent)]
    Address(#[from] go::InvalidIp),
    #[error("{0:?} is not a subnet")]
    Subnet(String),
    #[error("{0} has no room for a gateway")]
    NoGateway(IpNet),
}

impl From<legacy::Error> for Failure {
    fn from(error: legacy::Error) -> Self {
        if error.is_connect() {
            Self::Unreachable(error.into())
        } else {
            Self::Interrupted(error.into())
        }
    }
}

/// hyper's own messages name only the stage that failed, such as "client error (Connect)".
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    iter::successors(Some(error), |&error| error.source())
        .last()
        .unwrap_or(error)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected HOST or HOST:PORT, found {0:?}")]
pub struct InvalidAddress(String);

/// Returns `text` if it is `host[:port]`, so that a mistake shows at start.
pub fn check_address(text: &str) -> Result<String, InvalidAddress> {
    let is_valid = |authority: Authority| {
        let has_valid_port = authority.port_u16().is_some_and(|port| port != 0);
        !authority.host().is_empty() && !text.contains('@') && (has_valid_port || authority.host() == text)
    };
    if text.parse().is_ok_and(is_valid) {
        Ok(text.into())
    } else {
        Err(InvalidAddress(text.into()))
    }
}

impl Wireserver {
    /// `address` is `host[:port]`.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            timeout: TIMEOUT,
        }
    }

    /// The timeout covers a whole request, from connecting to the last byte.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub async fn host_interface(&self) -> Result<HostInterface, WireserverError> {
        self.query(INTERFACES_PATH, |reply| Ok(primary_interface(reply)?))
            .await
    }

    /// Returns the programmed version of each network container, by its ID in lower case.
    pub async fn versions(&self) -> Result<BTreeMap<String, i64>, WireserverError> {
        self.query(VERSIONS_PATH, programmed_versions).await
    }

    async fn query<T>(
        &self,
        path: &str,
        read: fn(&[u8]) -> Result<T, Failure>,
    ) -> Result<T, WireserverError> {
        tokio::time::timeout(self.timeout, self.get(path))
            .await
            .unwrap_or(Err(Failure::TimedOut(self.timeout)))
            .and_then(|reply| read(&reply))
            .map_err(|failure| WireserverError {
                address: self.address.clone(),
                failure,
            })
    }

    /// Requests are rare, so each has a client and a connection of its own.
    async fn get(&self, path: &str) -> Result<Bytes, Failure> {
        let uri = hyper::Uri::try_from(format!("http://{}{path}", self.address))
            .map_err(|error| Failure::Unreachable(error.into()))?;
        let client = Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build_http::<Empty<Bytes>>();
        let reply = client.get(uri).await?;
        if reply.status() != StatusCode::OK {
            return Err(Failure::Status(reply.status().to_string()));
        }
        match Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect().await {
            Ok(body) => Ok(body.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(Failure::TooLarge),
            Err(error) => Err(Failure::Interrupted(error)),
        }
    }
}

#[derive(Default)]
struct Versions {
    status: String,
    containers: Vec<Fields>,
}

impl Struct for Versions {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        Ok(Self {
            status: fields.take("httpStatusCode")?,
            containers: fields.take("networkContainers")?,
        })
    }
}

fn programmed_versions(reply: &[u8]) -> Result<BTreeMap<String, i64>, Failure> {
    let reply: Versions = go::parse(reply).map_err(ReplyError::Json)?;
    match reply.status.as_str() {
        "200" => {}
        "" => return Err(ReplyError::NoStatusCode.into()),
        _ => return Err(Failure::Status(reply.status)),
    }
    // A container with an invalid entry counts as not programmed, and does not affect the others.
    let entry = |mut container: Fields| {
        let id: String = container.take("networkContainerId").ok()?;
        Some((
            id.to_lowercase(),
            container.take::<String>("version").ok()?.parse().ok()?,
        ))
    };
    Ok(reply.containers.into_iter().filter_map(entry).collect())
}

#[derive(Deserialize)]
struct XmlInterfaces {
    #[serde(rename = "Interface", default)]
    interfaces: Vec<XmlInterface>,
}

#[derive(Deserialize)]
struct XmlInterface {
    #[serde(rename = "@IsPrimary", default)]
    is_primary: String,
    #[serde(rename = "IPSubnet", default)]
    subnets: Vec<XmlSubnet>,
}

#[derive(Deserialize)]
struct XmlSubnet {
    #[serde(rename = "@Prefix", default)]
    prefix: String,
    #[serde(rename = "IPAddress", default)]
    addresses: Vec<XmlAddress>,
}

#[derive(Deserialize)]
struct XmlAddress {
    #[serde(rename = "@Address", default)]
    address: String,
    #[serde(rename = "@IsPrimary", default)]
    is_primary: String,
}

/// Finds the primary address in the first subnet of the primary interface.
fn primary_interface(reply: &[u8]) -> Result<HostInterface, ReplyError> {
    // Go also reads `True` as a boolean, which XML Schema does not.
    let is_true = |flag: &str| flag.trim().eq_ignore_ascii_case("true");
    let reply: XmlInterfaces = quick_xml::de::from_reader(reply)?;
    let XmlSubnet { prefix, addresses } = reply
        .interfaces
        .iter()
        .filter(|interface| is_true(&interface.is_primary))
        .find_map(|interface| interface.subnets.first())
        .ok_or(ReplyError::NoPrimaryAddress)?;
    let subnet = prefix
        .trim()
        .parse()
        .map_err(|_| ReplyError::Subnet(prefix.clone()))?;
    let primary = addresses
        .iter()
        .find(|address| is_true(&address.is_primary))
        .ok_or(ReplyError::NoPrimaryAddress)?;
    let address = go::parse_address(primary.address.trim())?;
    HostInterface::in_subnet(address, subnet).ok_or(ReplyError::NoGateway(subnet))
}

impl HostInterface {
    /// Azure's gateway is the first address after the subnet's own. Returns `None` if there is no room for
    /// it.
    pub fn in_subnet(address: IpAddr, subnet: IpNet) -> Option<Self> {
        let gateway = match subnet.network() {
            IpAddr::V4(first) => IpAddr::V4((first.to_bits() | 1).into()),
            IpAddr::V6(first) => IpAddr::V6((first.to_bits() | 1).into()),
        };
        let subnet = subnet.trunc();
        (subnet.prefix_len() < subnet.max_prefix_len()).then_some(Self {
            address,
            subnet,
            gateway,
        })
    }
}
