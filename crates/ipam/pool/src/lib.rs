//! The address pool and its scaler, as state machines that are handed the time. Nothing here does I/O.
//!
//! An address is handed out only if three independent records agree that it is free: our [`Ledger`], the
//! node's Pods, and a survey of the node's own network. So the loss of any one gives no address twice.

mod census;
mod ledger;
mod pool;
mod reclaim;
mod refusal;
mod scaler;
mod stock;

#[cfg(test)]
mod tests;

pub use self::census::Census;
pub use self::ledger::{Holding, Ledger, Released};
pub use self::pool::{Pool, Sightings};
pub use self::reclaim::{Presence, Witness};
pub use self::refusal::{Refusal, Usage};
pub use self::scaler::{Limits, Scaler};
pub use self::stock::Programming;
