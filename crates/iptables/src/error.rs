use std::io;
use std::time::Duration;

use crate::Backend;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("SNAT is programmed with iptables, which only Linux has")]
    NotLinux,
    #[error(
        "iptables is not installed: PATH has no iptables-nft, iptables-legacy or iptables with its -restore"
    )]
    NotInstalled,
    #[error("the {0} back end is not installed: PATH needs iptables-{0} and iptables-{0}-restore")]
    BackendNotInstalled(Backend),
    #[error("cannot read {path}: {cause}")]
    Read { path: &'static str, cause: io::Error },
    #[error("cannot run `{command}`: {cause}")]
    Spawn { command: String, cause: io::Error },
    #[error("`{command}` did not finish within {} s and was killed", .timeout.as_secs())]
    Hung { command: String, timeout: Duration },
    #[error("`{command}` failed: {message}")]
    Failed {
        command: String,
        code: Option<i32>,
        message: String,
    },
    #[error("`{command}` printed {text:?}, which is not a listing of rules")]
    Listing { command: String, text: String },
    #[error("the {backend} nat table still differs after {writes} writes; is another program rewriting it?")]
    Contended { backend: Backend, writes: usize },
}
