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
    /// Our own: the agent answered CHECK with a no.
    NotProtected = 100,
    /// Our own: the same, to the IPAM plugin.
    NotLeased = 101,
}

#[derive(Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error {
            code: self,
            message: message.into(),
        }
    }
}
