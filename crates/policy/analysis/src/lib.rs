//! The logic of `explain`, `matrix`, `diff` and `check`. Nothing here does I/O.
//!
//! Every analysis starts from a [`ClusterView`] and matches rules with the reference evaluator, which
//! the dataplanes are tested against.

mod cluster_view;
mod diff;
mod enforcement;
pub mod explain;
mod isolation;
mod lints;
mod matrix;
mod mismatch;
mod outside;
mod port_table;
#[cfg(test)]
mod tests;
pub mod text;

pub use cluster_view::{ClusterView, WorkloadPods};
pub use diff::{Diff, DiffSide, NoWorkloads};
pub use enforcement::Enforcement;
pub use isolation::{Unisolated, UnisolatedPods, unisolated};
pub use lints::{Finding, Lint, lint};
pub use matrix::{AllowedConnection, Matrix, MatrixPeer};
pub use mismatch::{Mismatch, PeerMismatch, closest_rule};
pub use port_table::PortTable;
