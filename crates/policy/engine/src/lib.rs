//! Policy semantics, with no I/O.
//!
//! The incremental [`Index`] turns changes to the cluster into changes to a node's plan. The reference
//! evaluator, [`evaluate`], decides one connection straight from the policies, and gives its reasons. They
//! share no logic beyond selector matching and the rule for node-local DNS, so each is a check on the other. [`fail_closed`] makes a filter
//! safe to install when some of its rules are in doubt.

mod certainty;
mod dns;
mod evaluate;
mod fail_closed;
mod index;
mod offline;

#[cfg(test)]
mod tests;

pub use dns::DnsServers;
pub use evaluate::{
    Cluster, ClusterMatch, Connection, Lookup, Reason, TrafficPeer, Verdict, blocks_of, evaluate,
    evaluate_after, has_peer, has_port, networks_of,
};
pub use fail_closed::{Unenforceable, fail_closed};
pub use index::{Index, Limit, Pending, QueryIndex, Refusal, Sizes, refused_policies};
pub use offline::{compile, preview};
