//! The back end's errors. Each names the missing capability or kernel feature, if that is the cause.

use std::io;

use crate::uapi::{EAFNOSUPPORT, EINVAL, ENOENT, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot {attempt}: the agent lacks the capability CAP_NET_ADMIN")]
    Capability { attempt: String },
    #[error("cannot {attempt}: {cause}; the kernel needs {feature}")]
    Feature {
        attempt: String,
        cause: String,
        feature: &'static str,
    },
    #[error("cannot {attempt}: {cause}")]
    Other { attempt: String, cause: String },
    #[error("{0}")]
    Bypass(String),
    #[error("a dry run shows that the agent could not take over from Azure NPM: {0}")]
    DryRun(Box<Self>),
}

impl Error {
    /// `feature` is what the attempt needs of the kernel, if it needs anything optional.
    pub(crate) fn new(attempt: impl Into<String>, cause: &io::Error, feature: Option<&'static str>) -> Self {
        let attempt = attempt.into();
        match (cause.raw_os_error(), feature) {
            (Some(EPERM), _) => Self::Capability { attempt },
            (Some(ENOENT | EINVAL | EPROTONOSUPPORT | EOPNOTSUPP | EAFNOSUPPORT), Some(feature)) => {
                Self::Feature {
                    attempt,
                    cause: cause.to_string(),
                    feature,
                }
            }
            _ => Self::Other {
                attempt,
                cause: cause.to_string(),
            },
        }
    }
}
