//! Failures, as the CNI specification numbers them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    IncompatibleVersion = 1,
    InvalidEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    InvalidConfig = 7,
    TryAgainLater = 11,
    NotAvailable = 50,
    /// This code is our own. The agent refused CHECK.
    NotProtected = 100,
    /// This code is our own. The agent refused the IPAM plugin's CHECK.
    NotLeased = 101,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error {
            code: self,
            message: message.into(),
        }
    }
}
