//! The address pool and its scaler, as state machines that are handed the time. Nothing here does I/O.
//!
//! An address is handed out only if three independent records agree that it is free: our [`Allocations`], the
//! node's Pods, and a survey of the node's own network. So the loss of any one gives no address twice.

mod allocations;
mod blocks;
mod error;
mod pool;
mod reclaim;
mod scaler;
mod stats;

#[cfg(test)]
mod tests;

pub use self::allocations::{Allocation, Allocations, Released};
pub use self::blocks::NcVersions;
pub use self::error::{AllocationError, Usage};
pub use self::pool::{IpsInUse, Pool};
pub use self::reclaim::{Liveness, LivenessCheck};
pub use self::scaler::{Limits, Scaler};
pub use self::stats::Stats;
