//! What the plugin and the agent say to each other: one line of JSON each way, on one connection.
//!
//! The plugin on a node can be older than the agent. Within a version, fields are only ever added,
//! each with a default, and unknown ones are ignored.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::{ObjectName, Uid};
pub use fairlead_sandbox::{Attachment, NetnsFile};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;
/// This leaves room for a GC that lists several thousand attachments.
pub const MAX_MESSAGE: u64 = 1 << 20;
/// The longest that a running agent takes to answer, apart from its wait for HNS.
pub const PLUGIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "camelCase")]
pub enum Request {
    Add(Add),
    Del {
        attachment: Attachment,
    },
    Check {
        attachment: Attachment,
        addresses: BTreeSet<IpAddr>,
    },
    Gc {
        network: String,
        valid: BTreeSet<Attachment>,
    },
    // The rest come from the plugin as an IPAM plugin.
    Allocate(Allocate),
    Release {
        attachment: Attachment,
    },
    CheckLease {
        attachment: Attachment,
    },
    GcLeases {
        network: String,
        valid: BTreeSet<Attachment>,
    },
}

impl Request {
    /// The longest that a running agent takes to answer this.
    pub fn timeout(&self) -> Duration {
        match self {
            Self::Add(add) => PLUGIN_TIMEOUT + add.time_for_hns(),
            _ => PLUGIN_TIMEOUT,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Add {
    pub attachment: Attachment,
    pub network: String,
    pub pod: ObjectName,
    pub uid: Option<Uid>,
    pub addresses: BTreeSet<IpAddr>,
    /// The interfaces that earlier plugins made or used on the node's side.
    #[serde(default)]
    pub host_interfaces: Vec<String>,
    pub netns: Option<NetnsFile>,
    /// The plugin lets the pod start whatever the answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exempt: bool,
    /// The call does not come from our conflist, so the plugin holds new pods whatever the installer does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub chained_by_hand: bool,
}

impl Add {
    /// Looks up the sandbox's host links, which only Linux has. It blocks.
    pub(crate) fn host_links(&self) -> BTreeSet<u32> {
        cfg_select! {
            target_os = "linux" => fairlead_sandbox::scan::host_links(&self.host_interfaces, &self.addresses),
            _ => BTreeSet::new(),
        }
    }

    /// On Windows, an ADD waits this much longer for a write that HNS has not finished. One can take many seconds.
    pub(crate) fn time_for_hns(&self) -> Duration {
        Duration::from_secs(if cfg!(windows) && !self.exempt { 60 } else { 0 })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocate {
    pub attachment: Attachment,
    pub network: String,
    /// A runtime other than the kubelet's names none.
    pub pod: Option<ObjectName>,
    pub uid: Option<Uid>,
    pub netns: Option<NetnsFile>,
    /// The addresses that the runtime asks for, each once.
    #[serde(default)]
    pub desired: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "camelCase")]
pub enum Reply {
    Done,
    Refused {
        reason: String,
    },
    /// This answers [`Request::Allocate`], and [`Request::CheckLease`] if the plugin is to compare the addresses.
    Leased {
        addresses: Vec<Leased>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leased {
    /// The address has the prefix length of its subnet.
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the message is cut short, or longer than {MAX_MESSAGE} bytes")]
    Unfinished,
    #[error("the message is of version {0}, and this program reads up to {VERSION}")]
    Newer(u64),
    #[error("the message cannot be read: {0}")]
    Malformed(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    message: T,
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, WireError> {
    let mut line = serde_json::to_vec(&Versioned {
        version: VERSION,
        message,
    })?;
    line.push(b'\n');
    Ok(line)
}

pub fn decode<T: serde::de::DeserializeOwned>(line: &[u8]) -> Result<T, WireError> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let line = line.strip_suffix(b"\n").ok_or(WireError::Unfinished)?;
    match serde_json::from_slice(line)? {
        Header { version } if version > VERSION => Err(WireError::Newer(version)),
        Header { .. } => Ok(serde_json::from_slice::<Versioned<T>>(line)?.message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never edit these files to fit the code: plugins on nodes send these lines.
    const VERSION_1: &str = include_str!("testdata/requests-v1.jsonl");
    const LEASES_VERSION_1: &str = include_str!("testdata/lease-requests-v1.jsonl");

    #[test]
    fn the_requests_of_a_version_1_plugin_are_read_whole() {
        let value = |line: &[u8]| serde_json::from_slice::<serde_json::Value>(line).unwrap();
        assert_eq!(VERSION_1.lines().count(), 4);
        for line in [VERSION_1, LEASES_VERSION_1]
            .concat()
            .split_inclusive('\n')
            .map(str::as_bytes)
        {
            assert_eq!(
                value(&encode(&decode::<Request>(line).unwrap()).unwrap()),
                value(line)
            );
        }
    }

    #[test]
    fn added_fields_are_ignored_but_a_newer_version_is_named() {
        let read = |line: &str| decode::<Reply>(line.as_bytes()).map_err(|error| error.to_string());
        assert_eq!(
            read("{\"version\":1,\"result\":\"done\",\"took\":3}\n"),
            Ok(Reply::Done)
        );
        assert!(
            read("{\"version\":2,\"result\":\"done\"}\n")
                .unwrap_err()
                .contains("version 2")
        );
        assert!(
            read("{\"version\":1,\"result\":\"done\"}")
                .unwrap_err()
                .contains("cut short")
        );
    }
}
