//! The Windows back end: it turns a node's plan into ACLs on each pod's Host Networking Service (HNS)
//! endpoint, and installs them through the Host Compute Network (HCN) API.
//!
//! - [`compile`] turns a pod's profile into ACLs, and [`merge`] fits them in among the endpoint's others.
//! - The reconciler decides which calls to make and when, but does no I/O.
//! - [`backend`] is the loop that runs each of the reconciler's [`Job`]s against an [`Hcn`].

pub mod acl;
mod addresses;
pub mod backend;
mod compile;
mod degrade;
pub mod endpoint;
mod evaluator;
pub mod hcn;
mod initial_acls;
pub mod job;
pub mod json;
mod load_balancers;
pub mod merge;
mod namespaces;
mod orphan;
mod reconciler;
mod uninstall;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub use acl::{Policy, policies};
pub use addresses::addresses_in_use;
pub use compile::compile;
pub use evaluator::Evaluator;
pub use hcn::{Hcn, HcnError, ObjectKind, system};
pub use job::{Job, JobResult};
pub use load_balancers::DirectServerReturn;
pub use namespaces::namespaces;
pub use orphan::{DeleteOutcome, delete_orphan};
pub use uninstall::{Removal, remove_acls, uninstall};
