//! The crate through its public API, in one binary because linking is slow.
#![cfg(test)]

mod api;
mod config;
mod deletes;
mod fake;
mod fuzz;
mod state;
mod wireserver;
