//! NetworkPolicy semantics, twice over: an incremental [`Index`] that feeds the back ends, and a
//! plain [`evaluate`] that judges one connection and gives reasons. They share no logic beyond
//! selector matching, so each is a check on the other.

mod compile;
mod evaluate;
mod fail_closed;
mod index;

#[cfg(test)]
mod tests;

pub use compile::{compile, preview};
pub use evaluate::{
    Cluster, Connection, Reason, TrafficPeer, Verdict, blocks_of, evaluate, has_peer, has_port,
};
pub use fail_closed::{Doubt, fail_closed};
pub use index::{Index, Pending, Sizes};
