use std::io;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Iptables(#[from] fairlead_iptables::Error),
    #[error("cannot list the kernel's {what}: {cause}")]
    List { what: &'static str, cause: io::Error },
    #[error("iptables cannot name the rule `{0}`, which leads to a chain of NPM's; delete it by hand")]
    UndeletableJump(String),
    #[error("{count} of NPM's ipsets are still used by a rule or a list, such as {first}")]
    SetsInUse { count: usize, first: String },
    #[error("cannot destroy the ipset {name}: {cause}")]
    Destroy { name: String, cause: io::Error },
    #[error("its thread failed")]
    ThreadFailed,
}
