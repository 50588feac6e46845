//! A node plan as HNS endpoint ACLs, and the HCN calls that install them.
//!
//! [`compile`] turns a pod's profile into ACLs. The [`Reconciler`] decides which calls to make and
//! when, but makes none: its caller runs each [`Job`] against an [`Hcn`] and hands back the result.

pub mod acl;
pub mod backend;
mod birth;
mod census;
mod compile;
pub mod endpoint;
pub mod hcn;
pub mod job;
pub mod json;
mod judge;
pub mod merge;
mod negotiate;
mod orphan;
mod reconciler;
mod retained;
mod withdraw;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub use acl::{Acl, Policy, Settings, policies};
pub use census::addresses_in_use;
pub use compile::compile;
pub use hcn::{Hcn, HcnError, ObjectKind, Remedy, system};
pub use job::{Done, Job};
pub use judge::Judge;
pub use orphan::{Fate, delete_orphan};
pub use reconciler::{Audited, BornUnprotected, Options, Reconciler, Report};
pub use withdraw::{Withdrawal, withdraw};
