//! The logic of `explain`, `matrix`, `diff`, `test` and `check`. Nothing here does I/O.
//!
//! Every analysis starts from a [`ClusterView`] and is tested against the reference evaluator, as the
//! dataplanes are. `tiers` gives policies their meaning, `classes` groups the pods that they cannot tell apart,
//! and `symbolic` reasons about the pods that the input lacks.

pub mod assertions;
mod classes;
mod cluster_view;
mod connections;
mod diff;
mod enforcement;
pub mod explain;
mod exposure;
mod isolation;
mod lints;
mod matrix;
mod mismatch;
mod outside;
mod pairs;
mod port_table;
mod symbolic;
#[cfg(test)]
mod tests;
pub mod text;
mod tiers;
pub mod traffic;
pub mod usage;
mod verdicts;

pub use cluster_view::{ClusterView, WorkloadPods};
pub use connections::{AllowedConnection, Block, Connections, Ends, MatrixPeer};
pub use diff::{Diff, DiffSide, Difference, Undecided};
pub use enforcement::Enforcement;
pub use exposure::{Exposure, Party};
pub use isolation::{Unisolated, UnisolatedPods, unisolated};
pub use lints::{Finding, Lint, lint};
pub use matrix::Matrix;
pub use mismatch::{Mismatch, PeerMismatch, closest_rule};
pub use port_table::PortTable;
pub use symbolic::{Example, ExampleEnd, ExamplePod, TooComplex};
pub use tiers::Cause;
