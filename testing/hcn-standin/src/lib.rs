//! A stand-in for `computenetwork.dll`, so that `fairlead.exe` can be tested under Wine. Not shipped.
//!
//! It models what is publicly known of HNS, and is strict wherever the real service is undocumented.
//! It shares no code with the agent. It shows that the agent's calls and rules fit that model, and
//! says nothing about real HNS or about packets on Windows.
//!
//! ```text
//! fairlead.exe ─ ffi ─ library ─ service (pure) ─┐
//!                                                ├─ journal, in the directory $HCN_STANDIN_DIR
//! a test on Linux ───────────────────────────────┘
//! ```

pub mod acl;
pub mod call;
pub mod error;
pub mod faults;
pub mod journal;
pub mod library;
pub mod node;

mod create;
#[cfg(windows)]
mod ffi;
#[cfg(test)]
mod fixtures;
mod modify;
mod query;
mod reply;
mod service;

/// Names the directory that holds the journal.
pub const DIR_VARIABLE: &str = "HCN_STANDIN_DIR";
