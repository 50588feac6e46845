//! The reconciler on a simulated clock.

mod deny_rules;
mod drift;
mod edits;
mod hangs;
mod held_sandboxes;
mod initial_acls;
mod modes;
mod node;
mod order;
mod ownership;
mod rejections;
mod report;
mod unsynced;
