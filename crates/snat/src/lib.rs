//! The iptables chain `SWIFT-POSTROUTING` and its jump. Azure's DNS and instance metadata service (IMDS) answer
//! only the node's address, so these rules translate the pods' flows to it.
//!
//! ```text
//! pod subnets ─► rules ─► plan ─► reconcile ─► iptables
//! ```
//!
//! A [`Reconciler`] makes one pass. It uses `backend_choice` to pick nft or legacy, and `shadowing` to report
//! other programs' rules that match first. [`controller`] is the agent's loop around it.

mod backend_choice;
pub mod controller;
mod plan;
mod reconcile;
mod rules;
mod shadowing;
mod uninstall;

pub use backend_choice::{BackendChoice, ChoiceReason};
pub use plan::Plan;
pub use reconcile::{Mode, Reconciler, Report, Transaction};
pub use rules::{Services, SnatRule};
pub use shadowing::ShadowingRule;
pub use uninstall::uninstall;

pub const TABLE: &str = "nat";
const POSTROUTING: &str = "POSTROUTING";
/// Our chain has the name that Azure CNS uses, so that either program can take over from the other.
const CHAIN: &str = "SWIFT-POSTROUTING";
/// `azure-vnet` writes this chain, and restores it if it is deleted. We jump ahead of it and never change it.
const CNI_CHAIN: &str = "SWIFT";
