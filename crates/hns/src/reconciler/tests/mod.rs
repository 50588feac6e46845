//! The reconciler on a simulated clock.

mod drift;
mod hangs;
mod modes;
mod node;
mod order;
mod ownership;
mod refusals;
