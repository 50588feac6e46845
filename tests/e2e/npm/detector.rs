//! The detection of a running NPM's rules on iptables-nft.

use fairlead_testkit::{require, write_then_rename};

use super::stand_in::{running_npm, wait_standing_by};
use crate::snat::fixture::Node;

#[test]
fn standing_by_ends_when_npms_jump_is_replaced() {
    let node = require!(Node::new("nft"));
    node.active.commit(
        "filter",
        &[
            ":AZURE-NPM - [0:0]",
            "-A FORWARD -j AZURE-NPM",
            "-A AZURE-NPM -j DROP",
        ],
    );
    write_then_rename(node.manifest(), running_npm(86400).to_string());
    let spec = node
        .agent()
        .roles("policy")
        .flag("--resync", "100ms")
        .flag("--npm-grace", "1h");
    let agent = spec.manifests(node.manifest()).start();
    wait_standing_by(&agent, true);

    node.active.commit("filter", &["-R FORWARD 1 -j ACCEPT"]);
    wait_standing_by(&agent, false);
}
