//! Answers for operators, drawn from the plain evaluator's own matching: who can reach whom, what a
//! change opens and closes, why a connection is refused, and what looks like a mistake.

mod lints;
mod matrix;
mod miss;
mod port_table;
mod scene;
#[cfg(test)]
mod tests;

pub use lints::{Finding, Lint, lint};
pub use matrix::{End, Matrix, Reach};
pub use miss::{Miss, PeerMiss, nearest_miss};
pub use port_table::PortTable;
pub use scene::{Group, Scene, address_pairs};
