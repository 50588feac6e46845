//! Asking a node's HNS what its documentation does not say.
//!
//! Only [`scratch`] can create, write and delete. [`survey`] gets a handle that only reads, and
//! [`experiments`] one that writes only to the endpoint that was made for them.

mod experiments;
mod questions;
mod report;
mod scratch;
mod survey;

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use self::report::Evidence;
pub use fairlead_hns::endpoint::PROBE_ENDPOINT_NAME;

pub use self::report::{Answer, Observation, Open, Report, ScratchFate, Settled, System, Verdict};
use self::scratch::Session;
use fairlead_hns::hcn::{self, HcnError};

/// Where Windows updates and AKS's images switch changes to HNS and its packet filter on.
const FEATURE_KEYS: [&str; 3] = [
    r"SYSTEM\CurrentControlSet\Services\hns\State",
    r"SYSTEM\CurrentControlSet\Services\VfpExt\Parameters",
    r"SYSTEM\CurrentControlSet\Policies\Microsoft\FeatureManagement\Overrides",
];

pub struct Options {
    /// `None` is a private network, made for the purpose.
    pub placement: Option<Placement>,
    /// For each call.
    pub timeout: Duration,
}

/// One of the node's networks, and an address on it that the operator vouches for.
pub struct Placement {
    pub network: String,
    pub address: Ipv4Addr,
}

/// Why an inquiry did not begin, or did not reach its end.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("only Windows has HNS: run this on a Windows node")]
    NotWindows,
    #[error("another `fairlead doctor --hns` is running on this node")]
    AlreadyRunning,
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    #[error("cannot {0}: {1}")]
    Failed(&'static str, HcnError),
    #[error("cannot {0}: HNS did not answer within {1:?}")]
    Hung(&'static str, Duration),
    #[error("HNS is too slow to finish within {0:?}")]
    OutOfTime(Duration),
    #[error("interrupted")]
    Interrupted,
    #[error("fairlead panicked")]
    Panicked,
    #[error("{0}")]
    Unfit(String),
}

/// An error means that nothing was created. Whatever stops it later is in the report.
pub fn run(options: &Options) -> Result<Report, Stop> {
    let (hcn, machine) = hcn::host().ok_or(Stop::NotWindows)?;
    // A second run would take the first one's endpoint for a leftover.
    if !machine
        .claim(scratch::NAME)
        .map_err(|error| Stop::System("check for another run", error))?
    {
        return Err(Stop::AlreadyRunning);
    }
    let interrupted = machine
        .catch_interrupts()
        .map_err(|error| Stop::System("handle Ctrl-C", error))?;
    let session = Session::new(hcn, options.timeout, interrupted);
    let leftovers_removed = session.remove_leftovers()?;
    let reader = session.reader();
    let site = scratch::Site::choose(reader, options.placement.as_ref())?;
    let system = System {
        windows: machine.windows(),
        hns: reader.hns_version(machine),
        registry: FEATURE_KEYS
            .map(|key| (key, machine.registry_numbers(key)))
            .into(),
    };

    let mut evidence = Evidence::default();
    survey::node(reader, &mut evidence)?;
    let (ran, removed) = session.with_scratch(&site, |scratch| {
        survey::filters(reader, scratch, &mut evidence)?;
        experiments::run(scratch, options.timeout, &mut evidence)
    });
    let scratch = ScratchFate {
        network_type: site.network_type,
        own_network: options.placement.is_none(),
        leftovers_removed,
        not_removed: removed.err().map(|stop| stop.to_string()),
    };
    Ok(Report::new(
        system,
        scratch,
        evidence,
        ran.err().map(|stop| stop.to_string()),
    ))
}
