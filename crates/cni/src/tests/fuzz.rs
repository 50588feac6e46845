//! Mutation fuzzing of both roles: whatever the call, the answer is one that a runtime can read.

use fairlead_testkit::arbitrary;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::{Call, StandIn};
use crate::wire::Request;

const COMMANDS: [&str; 9] = [
    "ADD", "ADD", "ADD", "DEL", "CHECK", "GC", "STATUS", "VERSION", "add",
];
const VARIABLES: [&str; 4] = ["CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS", "CNI_ARGS"];
const TEXTS: [&str; 16] = [
    "",
    "é",
    "..",
    "a/b",
    "a:b",
    "\n",
    "*",
    "0.2.0",
    "0.4.0",
    "fairlead",
    "::ffff:198.18.0.5/120",
    "198.18.0.5/",
    "IP=,",
    "IP=2001:db8::5/129",
    ";=;K8S_POD_NAMESPACE=shop",
    "K8S_POD_NAMESPACE=a b;K8S_POD_NAME==",
];

fn splice() -> impl Strategy<Value = Value> {
    let others = json!([null, true, -1, 7, u64::MAX, 1e99, [], [null], [[]], {}, {"type": "fairlead"}]);
    prop_oneof![
        select(&TEXTS[..]).prop_map(Value::from),
        select(others.as_array().unwrap().clone())
    ]
}

/// Of everything inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(map) => map
            .iter()
            .map(|(key, child)| (key.replace('/', "~1"), child))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(at, child)| (at.to_string(), child))
            .collect(),
        _ => Vec::new(),
    };
    let below = |(key, child): (String, &Value)| {
        pointers(child)
            .into_iter()
            .chain([String::new()])
            .map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

proptest! {
    #![proptest_config(arbitrary::seeded(2000))]

    #[test]
    fn no_call_panics_fails_a_del_or_takes_an_address_in_vain(
        caller in select(&["ptp", "fairlead"][..]),
        command in select(&COMMANDS[..]),
        edits in vec((any::<Index>(), splice()), 0..4),
        variable in option::weighted(0.3, (select(&VARIABLES[..]), select(&TEXTS[..]))),
        cut in option::weighted(0.05, any::<Index>()),
    ) {
        let agent = StandIn::willing();
        let mut call = Call::from_ptp(&agent.socket)
            .with("type", json!(caller))
            .with("exemptNamespaces", json!(["kube-system"]))
            .with("ipam routes", json!([{"dst": "0.0.0.0/0", "gw": "198.18.0.1", "mtu": 1400}]))
            .with("runtimeConfig ips", json!(["198.18.0.5/24"]))
            .with("args cni ips", json!(["2001:db8::5"]))
            .with("cni.dev/valid-attachments", json!([{"containerID": "c1", "ifname": "eth0"}]))
            .with("prevResult interfaces", json!([{"name": "veth1"}, {"name": "eth0", "sandbox": "/n"}]))
            .with("prevResult ips", json!([{"address": "198.18.0.5/24", "interface": 1}]));
        for (position, splice) in edits {
            let pointer = position.get(&pointers(&call.config)).clone();
            *call.config.pointer_mut(&pointer).unwrap() = splice;
        }
        // No mutation may send the plugin to another socket, the default included.
        call.config["socket"] = json!(agent.socket);
        if call.config["ipam"].is_object() {
            call.config["ipam"]["socket"] = json!(agent.socket);
        }
        call.environment.extend(variable.map(|(name, value)| (name.into(), value.into())));
        let input = call.config.to_string().into_bytes();
        let outcome = call.run_on(command, &input[..cut.map_or(input.len(), |cut| cut.index(input.len()))]);

        let output = outcome.output.unwrap_or_default();
let received = agent.received();
        if outcome.success {
            assert_eq!(output.is_object(), matches!(command, "ADD" | "VERSION"), "{output}");
        } else {
            assert_ne!(command, "DEL");
            assert!(output["code"].is_u64() && output["msg"].is_string() && output["cniVersion"].is_string());
            assert_eq!(received, []);
        }
        for request in received {
            let attachment = match request {
                Request::Del { attachment } | Request::Release { attachment } => attachment.to_string(),
                _ => continue,
            };
            assert!(!attachment.contains('/') && attachment.matches(':').count() == 1, "{attachment}");
        }
    }
}
