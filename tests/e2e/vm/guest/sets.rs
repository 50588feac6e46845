//! Peer sets that change with no commit, and large sets.

use std::net::UdpSocket;

use fairlead_testkit::vm::assert_in_guest;
use fairlead_testkit::{Netns, TIMEOUT, wait_until};

use super::routed_node;
use crate::linux::churn::{assert_a_large_block_is_repaired, assert_churn_needs_no_commit};
use crate::linux::ruleset::nft;

#[test]
#[ignore = "runs in the virtual machine"]
fn peers_change_with_no_commit_and_a_large_block_is_repaired() {
    let mut fixture = routed_node();
    assert_churn_needs_no_commit(&mut fixture);
    assert_a_large_block_is_repaired(&mut fixture);
}

/// If it did not, steady churn would fill every peer set.
#[test]
#[ignore = "runs in the virtual machine"]
fn the_kernel_collects_an_element_that_a_packet_has_deleted() {
    assert_in_guest();
    let netns = Netns::new("collect").unwrap();
    nft(
        &netns,
        "table ip t {
            set s { type ipv4_addr; flags dynamic; size 1; }
            chain c {
                type filter hook output priority 0
                udp dport 1 update @s { ip daddr } drop
                udp dport 2 delete @s { ip daddr } drop
            }
        }",
    );
    let socket = netns.enter(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    let is_taken = |to: &str| socket.send_to(&[], to).is_err();
    assert!(is_taken("127.0.0.2:1") && !is_taken("127.0.0.3:1"));
    assert!(is_taken("127.0.0.2:2"));
    wait_until("room in the set", TIMEOUT, || is_taken("127.0.0.3:1"));
}
