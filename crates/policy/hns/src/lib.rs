//! A node plan as HNS endpoint ACLs, and the HCN calls that install them.
//!
//! [`compile`] turns a pod's profile into ACLs. The [`Reconciler`] decides which calls to make and
//! when, but makes none: its caller runs each [`Job`] against an [`Hcn`] and hands back the result.

pub mod acl;
mod addresses;
pub mod backend;
mod birth;
mod compile;
pub mod endpoint;
mod evaluator;
pub mod hcn;
pub mod job;
pub mod json;
pub mod merge;
mod negotiate;
mod orphan;
mod reconciler;
mod retained;
mod uninstall;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub use acl::{Acl, Policy, Settings, policies};
pub use addresses::addresses_in_use;
pub use compile::compile;
pub use evaluator::Evaluator;
pub use hcn::{ErrorKind, Hcn, HcnError, ObjectKind, system};
pub use job::{Job, JobResult};
pub use orphan::{DeleteOutcome, delete_orphan};
pub use reconciler::{Audited, BornUnprotected, Options, Reconciler, Report};
pub use uninstall::{Removal, remove_acls, uninstall};
