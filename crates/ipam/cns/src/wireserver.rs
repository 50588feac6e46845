//! The two questions that we ask Azure's host: the node's interface, and which version of each
//! network container it has programmed. One connection a question, with no proxy and no redirect.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::FieldError;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use quick_xml::events::{BytesStart, Event};
use tokio::net::TcpStream;

use crate::go::{self, Fields, Struct};

const INTERFACES: &str = "/machine/plugins?comp=nmagent&type=getinterfaceinfov1";
const VERSIONS: &str = "/machine/plugins?comp=nmagent&type=NetworkManagement%2Finterfaces%2Fapi-version%2F2";
const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 1 << 20;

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
    #[error("cannot be reached: {0}")]
    Unreachable(io::Error),
    #[error("gave no answer within {0:?}")]
    TimedOut(Duration),
    #[error("broke off its answer: {0}")]
    BrokeOff(Box<dyn Error + Send + Sync>),
    #[error("answered with status {0}")]
    Status(String),
    #[error("answered with more than {LARGEST_REPLY} bytes")]
    TooLarge,
    #[error("gave an answer that cannot be read: {0}")]
    Unreadable(String),
}

/// Returns `text` if it is `host[:port]`, so that a mistake shows at start.
pub fn check_address(text: &str) -> Result<String, String> {
    host_and_port(text).map(|_| text.to_owned())
}

impl Wireserver {
    /// `address` is `host[:port]`.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            timeout: TIMEOUT,
        }
    }

    /// For a whole question, from connecting to the last byte.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub async fn host_interface(&self) -> Result<HostInterface, WireserverError> {
        self.ask(INTERFACES, |reply| {
            primary_interface(reply).map_err(Failure::Unreadable)
        })
        .await
    }

    /// By the container's ID in lower case.
    pub async fn versions(&self) -> Result<BTreeMap<String, i64>, WireserverError> {
        self.ask(VERSIONS, programmed_versions).await
    }

    async fn ask<T>(&self, path: &str, read: fn(&[u8]) -> Result<T, Failure>) -> Result<T, WireserverError> {
        tokio::time::timeout(self.timeout, self.get(path))
            .await
            .unwrap_or(Err(Failure::TimedOut(self.timeout)))
            .and_then(|reply| read(&reply))
            .map_err(|failure| WireserverError {
                address: self.address.clone(),
                failure,
            })
    }

    async fn get(&self, path: &str) -> Result<Bytes, Failure> {
        let target = host_and_port(&self.address)
            .map_err(io::Error::other)
            .map_err(Failure::Unreachable)?;
        let request = Request::get(path)
            .header(header::HOST, &self.address)
            .body(Empty::<Bytes>::new());
        let request = request.map_err(io::Error::other).map_err(Failure::Unreachable)?;
        let stream = TcpStream::connect(target).await.map_err(Failure::Unreachable)?;
        let broke_off = |error: hyper::Error| Failure::BrokeOff(error.into());
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(broke_off)?;
        let exchange = async move {
            let reply = sender.send_request(request).await.map_err(broke_off)?;
            if reply.status() != StatusCode::OK {
                return Err(Failure::Status(reply.status().to_string()));
            }
            match Limited::new(reply.into_body(), LARGEST_REPLY).collect().await {
                Ok(body) => Ok(body.to_bytes()),
                Err(error) if error.is::<LengthLimitError>() => Err(Failure::TooLarge),
                Err(error) => Err(Failure::BrokeOff(error)),
            }
        };
        // Driven here and not in a task, so that the socket closes when we stop waiting. The
        // exchange learns of the connection's errors.
        let drive = async {
            _ = connection.await;
            std::future::pending().await
        };
        tokio::select! { reply = exchange => reply, never = drive => never }
    }
}

fn host_and_port(text: &str) -> Result<(String, u16), String> {
    let split = |authority: Authority| {
        let port = match text
            .strip_prefix(authority.host())
            .filter(|_| !text.contains('@'))?
        {
            "" => 80,
            rest => rest.strip_prefix(':')?.parse().ok().filter(|port| *port != 0)?,
        };
        let host = authority.host().trim_matches(['[', ']']);
        (!host.is_empty()).then(|| (host.to_owned(), port))
    };
    text.parse()
        .ok()
        .and_then(split)
        .ok_or_else(|| format!("expected HOST or HOST:PORT, found {text:?}"))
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
    let reply: Versions = go::parse(reply).map_err(|error| Failure::Unreadable(error.to_string()))?;
    match reply.status.as_str() {
        "200" => {}
        "" => return Err(Failure::Unreadable("httpStatusCode is missing".into())),
        _ => return Err(Failure::Status(reply.status)),
    }
    // A container whose entry makes no sense is not programmed, and holds up no other.
    let entry = |mut container: Fields| {
        let id: String = container.take("networkContainerId").ok()?;
        Some((
            id.to_lowercase(),
            container.take::<String>("version").ok()?.parse().ok()?,
        ))
    };
    Ok(reply.containers.into_iter().filter_map(entry).collect())
}

/// The primary address in the first subnet of the primary interface.
fn primary_interface(reply: &[u8]) -> Result<HostInterface, String> {
    let mut reader = quick_xml::Reader::from_reader(reply);
    let (mut in_primary, mut subnet) = (false, None);
    loop {
        let element = match reader.read_event().map_err(|error| format!("not XML: {error}"))? {
            Event::Start(element) | Event::Empty(element) => element,
            Event::Eof => break,
            _ => continue,
        };
        let is_primary = attribute(&element, "IsPrimary").eq_ignore_ascii_case("true");
        match (element.local_name().as_ref(), subnet) {
            ("Interface" | "IPSubnet", Some(_)) => break,
            ("Interface", None) => in_primary = is_primary,
            ("IPSubnet", None) if in_primary => {
                let prefix = attribute(&element, "Prefix");
                subnet = Some(
                    prefix
                        .parse::<IpNet>()
                        .map_err(|_| format!("{prefix:?} is not a subnet"))?,
                );
            }
            ("IPAddress", Some(subnet)) if is_primary => {
                let address = go::parse_address(&attribute(&element, "Address"))?;
                return HostInterface::in_subnet(address, subnet)
                    .ok_or_else(|| format!("{subnet} has no room for a gateway"));
            }
            _ => {}
        }
    }
    Err("it names no primary interface with a primary address".into())
}

fn attribute(element: &BytesStart, name: &str) -> String {
    let found = element.try_get_attribute(name).ok().flatten();
    found
        .map(|attribute| attribute.value.trim().to_owned())
        .unwrap_or_default()
}

impl HostInterface {
    /// With the gateway where Azure puts it, one after the subnet's own address, if there is room.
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
