//! Tests that run inside the virtual machine, one at a time.
//!
//! Emulation makes every process slow to start, so each test puts one node through several scenarios.

mod conntrack;
mod domain_names;
mod ipvs;
mod isolation;
mod links;
mod modules;
mod sets;

use fairlead_testkit::pods::{Host, Probe, Traffic};
use fairlead_testkit::vm::assert_in_guest;

use crate::linux::fixture::{Fixture, tcp, udp};

fn routed_node() -> Fixture {
    assert_in_guest();
    Fixture::routed().unwrap()
}

/// Raw SCTP probes are left out, because this kernel's own SCTP stack would answer them.
fn tcp_and_udp(client: &Host, server: &Host, port: u16) -> Vec<Probe> {
    [tcp(client, server, port), udp(client, server, port)].concat()
}

/// For [`fairlead_testkit::sctp::Servers`].
fn sctp(client: &Host, server: &Host, port: u16) -> Vec<Probe> {
    client.probes(server, Traffic::Sctp(port))
}
