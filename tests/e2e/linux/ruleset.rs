//! The kernel's rules, as the `nft` program shows them.

use std::collections::BTreeMap;

use fairlead_testkit::{Netns, Process, TIMEOUT, run_with_input, wait_until};
use serde_json::Value;

pub const TABLE: &str = "inet fairlead";

#[track_caller]
pub fn nft(netns: &Netns, script: &str) {
    run_with_input(netns.command("nft").args(["-f", "-"]), script);
}

/// Our table. It is empty if there is none.
pub fn text(netns: &Netns) -> String {
    list(netns, &[])
}

/// The table's chains, sets or maps.
pub fn all(netns: &Netns, kind: &str) -> Vec<Value> {
    entries(netns)
        .into_iter()
        .filter(|(found, _)| found == kind)
        .map(|(_, object)| object)
        .collect()
}

/// What the table does, whatever the order in which it was built: each chain's rules in order, and each
/// set's elements sorted. It leaves out what serves only the agent's loopback messages.
pub fn contents(netns: &Netns) -> BTreeMap<String, Vec<Value>> {
    let mut contents = BTreeMap::<_, Vec<_>>::new();
    for (kind, mut object) in entries(netns) {
        object.as_object_mut().unwrap().remove("handle");
        if let Some(elements) = object.get_mut("elem").and_then(Value::as_array_mut) {
            elements.sort_by_key(Value::to_string);
        }
        // A set gets a size along with the rules that write it.
        object.as_object_mut().unwrap().remove("size");
        let name = object.get("name").unwrap_or(&object["chain"]);
        let text = name.as_str().unwrap_or_default();
        if ["from_agent", "writable"].contains(&text) || text.starts_with("write_") {
            continue;
        }
        contents.entry(format!("{kind} {name}")).or_default().push(object);
    }
    contents
}

#[track_caller]
pub fn assert_same_contents(left: &Netns, right: &Netns) {
    let ours = contents(left);
    let theirs = contents(right);
    assert!(!ours.is_empty(), "there is no table");
    // Only an agent knows the pods' links, and the addresses that the Node does not list.
    let is_of_the_node = |key: &str| {
        let by_link = ["link_sources", "tag_sources", "checked_", "links_", "tags_"];
        key.starts_with("set \"node")
            || key.contains("spoofed_")
            || by_link.iter().any(|prefix| key.contains(&format!("\"{prefix}")))
    };
    for key in ours
        .keys()
        .chain(theirs.keys())
        .filter(|key| !is_of_the_node(key))
    {
        assert_eq!(
            ours.get(key),
            theirs.get(key),
            "{key}, in {} and in {}",
            left.name(),
            right.name()
        );
    }
}

fn entries(netns: &Netns) -> Vec<(String, Value)> {
    let listing: Value = serde_json::from_str(&list(netns, &["--json"])).unwrap_or_default();
    let entries = listing["nftables"].as_array().into_iter().flatten();
    let entries = entries.flat_map(|entry| entry.as_object().unwrap().clone());
    entries.filter(|(kind, _)| kind != "metainfo").collect()
}

fn list(netns: &Netns, flags: &[&str]) -> String {
    // Counters move with traffic, and are no part of the rules.
    let output = netns
        .command("nft")
        .arg("--stateless")
        .args(flags)
        .args(["list", "table", TABLE])
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// Each change to our table during `work`, as a line of `nft monitor`.
pub fn writes_during(netns: &Netns, work: impl FnOnce()) -> Vec<String> {
    let monitor = Process::spawn("nft monitor", netns.command("nft").arg("monitor"));
    let catch_up = |marker: &str| {
        wait_until("nft monitor to catch up", TIMEOUT, || {
            nft(netns, &format!("add table ip {marker}; delete table ip {marker}"));
            monitor.output().contains(marker)
        });
    };
    catch_up("before_work");
    work();
    catch_up("after_work");
    monitor
        .output()
        .lines()
        .filter(|line| line.contains(TABLE))
        .map(str::to_owned)
        .collect()
}
