//! Egress by domain name on Linux, tested with packets between namespaces.
//!
//! Most scenarios run with routed and with bridged pods, in both address families.

mod answers;
pub mod fixture;
mod kube_proxy;
mod lifetimes;
mod outages;
mod real_programs;
mod trust;
