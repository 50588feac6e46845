//! Black-box tests of the `fairlead` binary. They share one test binary, because linking is slow.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod agent;
mod cni;
mod demo;
mod doctor;
mod kubelet;
mod linux;
mod npm;
mod policy;
mod questions;
mod snat;
mod windows;
