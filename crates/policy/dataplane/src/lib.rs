//! What a back end is given and what it reports. It names no nftables or HNS type.
//!
//! It also holds the steps that every back end takes from a plan's filter towards its own rules:
//!
//! 1. [`RetainedPeers`] keeps the members of peer sets that are not yet synced.
//! 2. [`fail_closed`] replaces the rules that are in doubt, and [`resolve_unknown_ports`] gives named ports
//!    their retained numbers. [`RetainedPeers::degrade`] does both.
//! 3. [`merge_rules`] merges neighbouring rules that have the same action.

mod contract;
mod flows;
mod merge;
mod retained;
mod service_set;
#[cfg(test)]
mod tests;

pub use fairlead_policy_engine::{Unenforceable, fail_closed};

pub use self::contract::{
    Channels, Config, Confirmation, Context, Denial, EndpointConfirmation, Event, InitialRulesRequest,
    Request, RestoredPlan, Status,
};
pub use self::flows::{Connection, FlowBatch, Observation, Outcome, is_recorded, network_mask};
pub use self::merge::{RuleGroup, Service, merge_rules, merge_tier, services};
pub use self::retained::{MembersByPort, RetainedPeers, Revocations, resolve_unknown_ports, selector_digest};
pub use self::service_set::ServiceSet;
