//! The Host Compute Network API, as JSON in and JSON out.

#[cfg(windows)]
mod machine;
#[cfg(windows)]
mod windows;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use uuid::Uuid;

// These HRESULTs come from HCN, or from Windows if they start with 0x8007.
const ENDPOINT_NOT_FOUND: u32 = 0x803B_0002;
const PORT_NOT_FOUND: u32 = 0x803B_0007;
const INVALID_POLICY: u32 = 0x803B_000D;
const INVALID_POLICY_TYPE: u32 = 0x803B_000E;
const INVALID_REMOTE_ENDPOINT_OPERATION: u32 = 0x803B_000F;
const DEGRADED: u32 = 0x803B_0017;
const INVALID_JSON: u32 = 0x803B_001B;
const SERVICE_STOPPING: u32 = 0x803B_0020;
const TORN_DOWN: u32 = 0x803B_0031;
const ENDPOINT_NOT_ATTACHED: u32 = 0x803B_0034;
const ENDPOINT_NOT_LOCAL: u32 = 0x803B_0035;
const INVALID_PARAMETER: u32 = 0x8007_0057;
const ELEMENT_NOT_FOUND: u32 = 0x8007_0490;
const RPC_UNAVAILABLE: u32 = 0x8007_06BA;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Endpoint,
    Network,
    Namespace,
    LoadBalancer,
}

/// Every call blocks, and none can be cancelled.
pub trait Hcn: Send + Sync {
    fn enumerate(&self, kind: ObjectKind, query: &str) -> Result<String, HcnError>;
    fn query(&self, kind: ObjectKind, id: Uuid, query: &str) -> Result<String, HcnError>;
    fn modify(&self, kind: ObjectKind, id: Uuid, request: &str) -> Result<(), HcnError>;
}

/// Returns this machine's HNS, if its operating system has one.
pub fn system() -> Option<Arc<dyn Hcn>> {
    cfg_select! {
        windows => Some(Arc::new(windows::ComputeNetwork)),
        _ => None,
    }
}

/// These calls are separate from [`Hcn`], so that the reconciler can neither create nor delete. HNS picks a
/// new object's GUID, and the reply is that object.
pub trait Lifecycle: Hcn {
    fn create_network(&self, settings: &str, query: &str) -> Result<String, HcnError>;
    fn create_endpoint(&self, network: Uuid, settings: &str, query: &str) -> Result<String, HcnError>;
    fn delete(&self, kind: ObjectKind, id: Uuid) -> Result<(), HcnError>;
}

/// What `doctor --hns` needs from Windows, besides HCN.
pub trait Machine: Sync {
    /// Returns the edition and the build.
    fn windows(&self) -> Option<String>;
    /// This call asks HNS, and so can hang.
    fn hns_version(&self) -> Option<String>;
    /// Returns the numbers directly under a key of `HKEY_LOCAL_MACHINE`.
    fn registry_numbers(&self, key: &str) -> Option<BTreeMap<String, u32>>;
    /// Takes a named mutex until this process ends, however it ends. Returns false if another process has it.
    fn claim(&self, name: &str) -> io::Result<bool>;
    /// From now on, Ctrl-C and other console signals set this flag and do not end the process.
    fn catch_interrupts(&self) -> io::Result<&'static AtomicBool>;
}

pub fn host() -> Option<(Arc<dyn Lifecycle>, &'static dyn Machine)> {
    cfg_select! {
        windows => Some((Arc::new(windows::ComputeNetwork), &machine::Windows)),
        _ => None,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message} ({code:#010X})")]
pub struct HcnError {
    /// The code is an HRESULT.
    pub code: u32,
    pub message: String,
}

/// The classes of error that callers handle differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// HNS says that the object is gone.
    NotFound,
    /// The endpoint is another node's.
    RemoteEndpoint,
    /// HNS will never take this payload.
    InvalidPayload,
    /// The endpoint may have been replaced, or HNS restarted.
    Unavailable,
    Other,
}

impl HcnError {
    const UNSPECIFIED: u32 = 0x8000_4005;

    /// A call has failed if it gives a failure code, an error record, or both.
    pub fn check(result: i32, record: Option<&str>) -> Result<(), Self> {
        let record = record.map(str::trim).filter(|record| !record.is_empty());
        if result >= 0 && record.is_none() {
            return Ok(());
        }
        let parsed = record
            .and_then(|record| serde_json::from_str(record).ok())
            .unwrap_or_default();
        let recorded_code =
            crate::json::number(&parsed, "ErrorCode").and_then(|code| u32::try_from(code).ok());
        let message = Some(crate::json::text(&parsed, "Error").trim()).filter(|text| !text.is_empty());
        Err(Self {
            code: if result < 0 {
                result.cast_unsigned()
            } else {
                recorded_code.unwrap_or(Self::UNSPECIFIED)
            },
            message: message.or(record).unwrap_or("HNS gave no reason").into(),
        })
    }

    pub fn unreadable_reply(cause: impl std::fmt::Display) -> Self {
        Self {
            code: Self::UNSPECIFIED,
            message: format!("cannot read the reply of HNS: {cause}"),
        }
    }

    /// Returns whether HNS or the endpoint is going away, so the payload is not to blame. "Element not
    /// found" is not among these, since it does not say which element.
    pub fn means_going_away(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::NotFound | ErrorKind::RemoteEndpoint | ErrorKind::Unavailable
        ) && !matches!(self.code, DEGRADED | ELEMENT_NOT_FOUND)
    }

    /// Only the code is used, because the text is localised.
    pub fn kind(&self) -> ErrorKind {
        match self.code {
            ENDPOINT_NOT_FOUND | ELEMENT_NOT_FOUND => ErrorKind::NotFound,
            INVALID_REMOTE_ENDPOINT_OPERATION | ENDPOINT_NOT_LOCAL => ErrorKind::RemoteEndpoint,
            INVALID_POLICY | INVALID_POLICY_TYPE | INVALID_JSON | INVALID_PARAMETER => {
                ErrorKind::InvalidPayload
            }
            PORT_NOT_FOUND
            | DEGRADED
            | TORN_DOWN
            | ENDPOINT_NOT_ATTACHED
            | SERVICE_STOPPING
            | RPC_UNAVAILABLE => ErrorKind::Unavailable,
            _ => ErrorKind::Other,
        }
    }
}
