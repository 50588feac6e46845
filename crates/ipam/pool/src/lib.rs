//! The IP address pool and its scaler. They do no I/O, and the caller passes in the time.
//!
//! An address is allocated only if three independent records agree that it is free: our [`Allocations`], the
//! status of the node's Pods, and a scan of the node's network. So losing any one of them gives no address
//! twice.

mod allocations;
mod blocks;
mod error;
mod pool;
mod reclaim;
mod scaler;
mod stats;

#[cfg(test)]
mod tests;

pub use self::allocations::{Allocations, Released};
pub use self::blocks::NcVersions;
pub use self::error::{AllocationError, Usage};
pub use self::pool::{IpsInUse, Pool};
pub use self::reclaim::LivenessCheck;
pub use self::scaler::{Limits, Scaler};
pub use self::stats::Stats;
