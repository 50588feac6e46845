//! Black-box tests of the `fairlead` binary. They share one test binary, because linking is slow.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod agent;
mod analysis;
mod api;
mod bench;
mod chart;
mod cni;
mod demo;
mod doctor;
mod domain_names;
mod guardrails;
mod ipam;
mod kubelet;
mod linux;
mod manual;
mod npm;
mod packages;
mod policy;
mod pool_config;
mod snat;
mod taint;
mod vm;
mod windows;
