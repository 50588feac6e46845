//! Why a request gets no address. The text reaches the pod's events, and has the phrases of CNS's that
//! operators search for.

use std::fmt;
use std::net::IpAddr;

use fairlead_model::address::Family;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllocationError {
    #[error("no address is handed out yet: waiting for {0}")]
    NotReady(&'static str),
    #[error("not enough IPs available: the pool is full; {0}")]
    Full(Usage),
    #[error(
        "not enough IPs available, waiting on Azure CNS to allocate more: {usage}{}",
        of_container(status)
    )]
    WaitingForAzure { usage: Usage, status: String },
    #[error(
        "not enough IPs available: {pending} {} addresses are not yet programmed; the wireserver has not \
         confirmed version {version} of the network container {container}", name(*family)
    )]
    NotProgrammed {
        family: Family,
        pending: u64,
        container: String,
        version: i64,
    },
    #[error("the address {0} {1}")]
    Unavailable(IpAddr, &'static str),
}

impl AllocationError {
    pub const REASONS: [&str; 6] = [
        "not-ready",
        "pool-full",
        "leaked",
        "waiting-for-azure",
        "not-programmed",
        "address-unavailable",
    ];

    pub fn reason(&self) -> &'static str {
        let [not_ready, full, leaked, waiting, not_programmed, unavailable] = Self::REASONS;
        match self {
            Self::NotReady(_) => not_ready,
            Self::Full(Usage { leaked: 0, .. }) => full,
            Self::Full(_) => leaked,
            Self::WaitingForAzure { .. } => waiting,
            Self::NotProgrammed { .. } => not_programmed,
            Self::Unavailable(..) => unavailable,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub family: Family,
    pub size: u64,
    pub leaked: usize,
    pub unowned: usize,
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "all {} {} addresses are in use", self.size, name(self.family))?;
        if self.leaked > 0 {
            write!(
                f,
                "; {} look leaked, and are reclaimed if their sandboxes stay away",
                self.leaked
            )?;
        }
        if self.unowned > 0 {
            write!(
                f,
                "; {} have no known owner, but a Pod or the node shows them",
                self.unowned
            )?;
        }
        Ok(())
    }
}

fn name(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}

fn of_container(status: &str) -> String {
    if status.is_empty() {
        String::new()
    } else {
        format!("; the network container's status is {status}")
    }
}
