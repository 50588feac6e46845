//! The only record of this node's pod sandboxes: the pod, the IP addresses and the host links of each.
//!
//! ```text
//! CNI server ── ADD, DEL, GC ──┐
//! IPAM ──────── allocations ───┼─► Sandboxes ─┬─► Feed ─► policy controller
//! local Pods, link discovery ──┘              └─► bindings.json
//! ```
//!
//! | A sandbox is known from | It ends on | It is saved in |
//! |---|---|---|
//! | CNI ADD | DEL, GC, ADDs that take all its addresses, a reboot, or proof that it is gone | `bindings.json` |
//! | An IPAM request | The end of its allocation, for which IPAM asks for that same proof | `ipam.json` |
//! | The link that carries a Pod's address | Another pod's claim to the address, a reboot, or that proof | `bindings.json` |
//!
//! IPAM copies its sandboxes into `ipam.json`, so that one write saves an allocation together with its pod.
//! A sandbox keeps its pod's last labels if the Pod object goes first. A missing Pod or route is no proof that
//! a sandbox is gone, because a running sandbox can lose either.

mod checkpoint;
pub mod feed;
mod gc;
#[cfg(windows)]
mod hcn_namespaces;
mod liveness;
mod local_pods;
mod metrics;
mod pod;
mod policy;
mod record;
#[cfg(target_os = "linux")]
pub mod scan;
mod store;

pub use self::checkpoint::{FILE as STATE_FILE, SaveError, SavedPod, saved_addresses};
pub use self::liveness::{HostResources, NetnsFile};
pub use self::local_pods::{LocalPodCache, LocalPods};
pub use self::policy::{AGENT_TIMEOUT, PolicyClient, PolicyError};
pub use self::record::{Attachment, LinksByAddress, Sandbox};
pub use self::store::{Inputs, MissedAdd, Sandboxes};
