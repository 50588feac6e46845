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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Endpoint,
    Network,
}

/// Every call blocks, and none can be cancelled.
pub trait Hcn: Send + Sync {
    fn enumerate(&self, kind: ObjectKind, query: &str) -> Result<String, HcnError>;
    fn query(&self, kind: ObjectKind, id: Uuid, query: &str) -> Result<String, HcnError>;
    fn modify(&self, kind: ObjectKind, id: Uuid, request: &str) -> Result<(), HcnError>;
}

/// This machine's HNS, if its operating system has one.
pub fn system() -> Option<Arc<dyn Hcn>> {
    cfg_select! {
        windows => Some(Arc::new(windows::ComputeNetwork)),
        _ => None,
    }
}

/// Apart from [`Hcn`], so that the reconciler can neither create nor delete. HNS picks a new object's
/// GUID, and the reply is that object.
pub trait Lifecycle: Hcn {
    fn create_network(&self, settings: &str, query: &str) -> Result<String, HcnError>;
    fn create_endpoint(&self, network: Uuid, settings: &str, query: &str) -> Result<String, HcnError>;
    fn delete(&self, kind: ObjectKind, id: Uuid) -> Result<(), HcnError>;
}

/// What an inquiry needs of Windows, beside HCN.
pub trait Machine: Sync {
    /// The edition and the build.
    fn windows(&self) -> Option<String>;
    /// It asks HNS, and so can hang.
    fn hns_version(&self) -> Option<String>;
    /// The numbers directly under a key of `HKEY_LOCAL_MACHINE`.
    fn registry_numbers(&self, key: &str) -> Option<BTreeMap<String, u32>>;
    /// Holds `name` until this process ends, however it ends. False if another process has it.
    fn claim(&self, name: &str) -> io::Result<bool>;
    /// From now on, Ctrl-C and its kin set this flag and do not end the process.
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
    /// An HRESULT.
    pub code: u32,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The object is said to be gone.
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

    /// HNS or the endpoint is on its way out, so the payload is not to blame. "Element not found" is
    /// not among these, since it does not say which element.
    pub fn means_going_away(&self) -> bool {
        const DEGRADED: u32 = 0x803B_0017;
        const ELEMENT_NOT_FOUND: u32 = 0x8007_0490;
        matches!(
            self.kind(),
            ErrorKind::NotFound | ErrorKind::RemoteEndpoint | ErrorKind::Unavailable
        ) && !matches!(self.code, DEGRADED | ELEMENT_NOT_FOUND)
    }

    /// By code alone: the text is localised.
    pub fn kind(&self) -> ErrorKind {
        match self.code {
            0x803B_0002 | 0x8007_0490 => ErrorKind::NotFound,
            0x803B_000F | 0x803B_0035 => ErrorKind::RemoteEndpoint,
            0x803B_000D | 0x803B_000E | 0x803B_001B | 0x8007_0057 => ErrorKind::InvalidPayload,
            0x803B_0007 | 0x803B_0017 | 0x803B_0031 | 0x803B_0034 | 0x803B_0020 | 0x8007_06BA => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Other,
        }
    }
}
