//! HRESULTs, and the error record that goes with them.

use serde::{Deserialize, Serialize};
use serde_json::json;

pub const NETWORK_NOT_FOUND: u32 = 0x803B_0001;
pub const ENDPOINT_NOT_FOUND: u32 = 0x803B_0002;
pub const PORT_NOT_FOUND: u32 = 0x803B_0007;
pub const POLICY_NOT_FOUND: u32 = 0x803B_0008;
pub const INVALID_POLICY: u32 = 0x803B_000D;
pub const INVALID_POLICY_TYPE: u32 = 0x803B_000E;
pub const ENDPOINT_IS_REMOTE: u32 = 0x803B_000F;
pub const NETWORK_EXISTS: u32 = 0x803B_0010;
pub const POLICY_EXISTS: u32 = 0x803B_0012;
pub const DEGRADED: u32 = 0x803B_0017;
pub const INVALID_JSON: u32 = 0x803B_001B;
pub const INVALID_IP: u32 = 0x803B_001E;
pub const SERVICE_STOPPING: u32 = 0x803B_0020;
pub const STILL_REFERENCED: u32 = 0x803B_002C;
pub const NOT_ATTACHED: u32 = 0x803B_0034;
pub const INVALID_HANDLE: u32 = 0x8007_0006;
pub const INVALID_PARAMETER: u32 = 0x8007_0057;
pub const ELEMENT_NOT_FOUND: u32 = 0x8007_0490;
pub const RPC_UNAVAILABLE: u32 = 0x8007_06BA;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub code: u32,
    /// This explains a failed test. The caller never sees it, since real HNS gives no detail either.
    pub why: String,
    /// No correct caller gets this failure, whatever state the node is in.
    pub misuse: bool,
}

impl Failure {
    pub(crate) fn new(code: u32, why: impl Into<String>) -> Self {
        Self {
            code,
            why: why.into(),
            misuse: false,
        }
    }

    pub(crate) fn misuse(code: u32, why: impl Into<String>) -> Self {
        Self {
            code,
            why: why.into(),
            misuse: true,
        }
    }

    pub(crate) fn record(&self) -> String {
        json!({"Success": false, "Error": "The stand-in refused the call. ", "ErrorCode": self.code})
            .to_string()
    }
}
