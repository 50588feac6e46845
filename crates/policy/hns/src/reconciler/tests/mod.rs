//! The reconciler on a simulated clock.

mod births;
mod drift;
mod hangs;
mod modes;
mod node;
mod order;
mod ownership;
mod refusals;
mod report;
mod unsynced;
