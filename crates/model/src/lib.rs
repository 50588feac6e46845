//! Small validated types that the other crates share. Nothing here does I/O.
//!
//! A source turns Kubernetes objects into [`Change`]s, the policy index turns those into
//! [`plan::PlanUpdate`]s, and a back end programs the resulting [`plan::NodePlan`].

pub mod address;
pub mod change;
pub mod cluster_policy;
pub mod digest;
pub mod dns;
pub mod domain;
pub mod interner;
pub mod inventory;
pub mod labels;
pub mod lease;
pub mod mode;
pub mod network;
pub mod nnc_status;
pub mod object;
pub mod plan;
pub mod pod;
pub mod policy;
pub mod pool_config;
pub mod ports;
pub mod report;
pub mod unsupported;

pub use change::{Change, Delta};
pub use object::{FieldError, ObjectName, Uid};

fn write_list<T: std::fmt::Display>(
    f: &mut std::fmt::Formatter<'_>,
    items: impl IntoIterator<Item = T>,
) -> std::fmt::Result {
    items
        .into_iter()
        .enumerate()
        .try_for_each(|(i, item)| write!(f, "{}{item}", if i == 0 { "" } else { "," }))
}
