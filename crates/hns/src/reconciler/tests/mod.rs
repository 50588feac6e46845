//! The reconciler on a simulated clock.

mod drift;
mod hangs;
mod node;
mod order;
mod ownership;
mod refusals;
