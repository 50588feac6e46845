//! What it costs to keep an eye on a running NPM.

use std::time::Duration;

use fairlead_testkit::{holds_for, require, write_then_rename};

use super::stand_in::{running_npm, wait_standing_by};
use crate::snat::fixture::Node;

#[test]
fn on_nft_its_rules_are_listed_again_only_when_they_change() {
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
    let listings = ["FORWARD", "AZURE-NPM"].map(|chain| format!("iptables-nft -t filter -S {chain}"));
    holds_for("no further call", Duration::from_secs(1), || {
        node.calls() == listings
    });

    node.active.commit("filter", &["-R FORWARD 1 -j ACCEPT"]);
    wait_standing_by(&agent, false);
}
