//! On random clusters, the printed YAML allows every recorded flow, and nothing else that it does not report.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_testkit::arbitrary::seeded;
use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::{Files, flow, pod, record};

const ENDS: [&str; 9] = [
    "shop/a",
    "shop/b",
    "shop/c",
    "shop/d",
    "shop/e",
    "bank/a",
    "bank/b",
    "203.0.113.1",
    "2001:db8::1",
];
const WORKLOADS: usize = 7;
const PORTS: [&str; 3] = ["80/tcp", "80/udp", "9/sctp"];

/// Few values, so that workloads collide. YAML reads each as something other than text unless it is quoted.
fn labels() -> impl Strategy<Value = BTreeMap<&'static str, &'static str>> {
    let keys = select(&["app", "component", "tier", "on", "version"][..]);
    btree_map(keys, select(&["no", "1e3", "010", ""][..]), 0..4)
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn the_policies_allow_what_was_recorded_and_report_the_rest(
        labels in vec(labels(), WORKLOADS),
        others in btree_set((select(&ENDS[..]), select(&ENDS[..]), select(&PORTS[..])), 0..14),
    ) {
        let mut recorded = others;
        recorded.insert(("shop/a", "shop/b", PORTS[0]));
        let pods = |release: &str| -> Vec<Value> {
            let replicas = ENDS.iter().zip(&labels).flat_map(|(name, labels)| {
                let mut labels = json!(labels);
                if labels.get("version").is_some() {
                    labels["version"] = release.into();
                }
                ["x", "y"].map(|suffix| pod(name, &format!("{release}{suffix}"), labels.clone()))
            });
            replicas.collect()
        };
        let flows = Vec::from_iter(recorded.iter().map(|(from, to, port)| flow(from, to, port)));
        let files = Files::new(&pods("old"), &record(&flows));
        let printed = files.suggest("");
        prop_assert_eq!(printed.code, 0, "{:?}", printed);
        let result = files.suggest("-o json").json();
        let reported: BTreeSet<(&str, &str, &str)> = (result["alsoAllowed"].as_array().unwrap().iter())
            .map(|link| ["from", "to", "port"].map(|key| link[key].as_str().unwrap()).into())
            .collect();

        // The policies must outlast a rollout, which changes every pod's hash and version.
        files.write("cluster.yaml", super::yaml(&pods("new")));
        let applied = files.applying(&printed.out);
        let end = |end: &str, suffix| if end.contains('/') { format!("{end}-new{suffix}") } else { end.into() };
        for (from, to) in ENDS.iter().flat_map(|from| ENDS.map(|to| (*from, to))) {
            for port in PORTS.into_iter().filter(|_| from.starts_with("shop") || to.starts_with("shop")) {
                let link = (from, to, port);
                prop_assert_eq!(
                    applied.allows(&end(from, "x"), &end(to, "y"), port),
                    recorded.contains(&link) || reported.contains(&link),
                    "{:?}\n{}", link, printed.out
                );
            }
        }
    }
}
