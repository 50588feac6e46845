//! `fairlead.exe` under Wine, against the stand-in for `computenetwork.dll`.
//!
//! The tests evaluate the ACLs that the stand-in stores. No packet is sent, and no real HNS is involved.
//! Every test also ends with the checks in [`invariants`].

pub mod fixture;
mod invariants;
pub mod objects;

mod cluster;
mod cni;
mod endpoints;
mod explain;
mod faults;
mod foreign;
mod ipam;
mod lifecycle;
mod modes;
mod rejection;
mod rules;
mod standby;
mod tiers;
mod uninstall;
mod writes;

/// Makes a test of each scenario, on manifest files. [`cluster`] runs some again on an API server.
macro_rules! on_manifests {
    ($($scenario:ident),+ $(,)?) => {
        mod on_manifests {
            $(
                #[test]
                fn $scenario() {
                    super::$scenario(fairlead_testkit::require!(super::Fixture::new()));
                }
            )+
        }
    };
}
use on_manifests;
