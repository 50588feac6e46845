//! Probes a node's HNS for the behaviour that its documentation does not describe.
//!
//! Only [`scratch`] can create, write and delete. [`inspect`] gets a handle that only reads, and
//! [`experiments`] one that writes only to the endpoint that was made for them.

mod experiments;
mod inspect;
mod questions;
mod report;
mod scratch;

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

pub use fairlead_hns::endpoint::PROBE_ENDPOINT_NAME;
use fairlead_hns::hcn::{self, HcnError};

use self::report::Evidence;
pub use self::report::{Answer, Observation, Report, ScratchSummary, Settled, System, Unresolved, Verdict};
use self::scratch::Session;

/// Where Windows updates and AKS's images switch changes to HNS and its packet filter on.
const FEATURE_KEYS: [&str; 3] = [
    r"SYSTEM\CurrentControlSet\Services\hns\State",
    r"SYSTEM\CurrentControlSet\Services\VfpExt\Parameters",
    r"SYSTEM\CurrentControlSet\Policies\Microsoft\FeatureManagement\Overrides",
];

pub struct Options {
    /// `None` is a private network, made for the purpose.
    pub placement: Option<Placement>,
    /// Each call to HNS gets this long.
    pub timeout: Duration,
}

/// One of the node's networks, and an IP address on it that the operator says is free.
pub struct Placement {
    pub network: String,
    pub address: Ipv4Addr,
}

/// Why the probe did not start, or stopped early.
#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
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
    #[error("HNS has no network {name:?}, only {known:?}")]
    NoSuchNetwork { name: String, known: Vec<String> },
    #[error("{address} is no host address of a subnet of the network {network:?}")]
    AddressOutsideNetwork { address: Ipv4Addr, network: String },
    #[error("the network {network:?} itself uses {address}, as its gateway or for the node")]
    AddressOfNetwork { address: Ipv4Addr, network: String },
    #[error("an endpoint already has the address {0}")]
    AddressInUse(Ipv4Addr),
    #[error("the node's networks use every documentation range: give a network and an address")]
    NoFreeRange,
    #[error("HNS did not give the scratch endpoint the address that it asked for")]
    WrongAddress,
    #[error("HNS has not answered a creation, and may still carry it out")]
    CreationPending,
    #[error("the scratch endpoint has vanished")]
    EndpointGone,
    #[error("HNS still lists {PROBE_ENDPOINT_NAME} after deleting it")]
    NotDeleted,
    #[error("the network {PROBE_ENDPOINT_NAME} is not private, or a container uses it, so it is left alone")]
    NetworkInUse,
    #[error("the scratch endpoint is of no use, since its first ACLs were {outcome}")]
    ControlFailed { outcome: String },
    #[error("each experiment needs an Update to replace the last one's ACLs")]
    UpdateDoesNotReplace,
}

/// An error means that nothing was created. Whatever stops it later is in the report.
pub fn run(options: &Options) -> Result<Report, ProbeError> {
    let (hcn, machine) = hcn::host().ok_or(ProbeError::NotWindows)?;
    // A second run would take the first one's endpoint for a leftover.
    if !machine
        .claim(scratch::NAME)
        .map_err(|error| ProbeError::System("check for another run", error))?
    {
        return Err(ProbeError::AlreadyRunning);
    }
    let interrupted = machine
        .catch_interrupts()
        .map_err(|error| ProbeError::System("handle Ctrl-C", error))?;
    let session = Session::new(hcn, options.timeout, interrupted);
    let leftovers_removed = session.remove_leftovers()?;
    let client = session.client();
    let config = scratch::ScratchConfig::choose(client, options.placement.as_ref())?;
    let system = System {
        windows: machine.windows(),
        hns: client.hns_version(machine),
        registry: FEATURE_KEYS
            .map(|key| (key, machine.registry_numbers(key)))
            .into(),
    };

    let mut evidence = Evidence::default();
    inspect::node(client, &mut evidence)?;
    let (ran, removed) = session.with_scratch(&config, |scratch| {
        inspect::filters(client, scratch, &mut evidence)?;
        experiments::run(scratch, options.timeout, &mut evidence)
    });
    let scratch = ScratchSummary {
        network_type: config.network_type,
        own_network: options.placement.is_none(),
        leftovers_removed,
        not_removed: removed.err().map(|error| error.to_string()),
    };
    Ok(Report::new(
        system,
        scratch,
        evidence,
        ran.err().map(|error| error.to_string()),
    ))
}
