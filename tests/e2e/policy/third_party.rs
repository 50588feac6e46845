//! Policies as other projects publish them.

use std::fs;

use fairlead_manifests::DiagnosticKind;
use fairlead_testkit::{require, upstream_data};

const REFUSED: [(&str, &str); 3] = [
    (
        "argo-cd--network-policy.yaml",
        "\"extensions/v1beta1\" is not served",
    ),
    ("homelab--fluentbit-netpol.yaml", "ipBlock.cidr: \"${"),
    ("nca--checks-network-policy.yaml", "has no prefix length"),
];
const WARNED_OF: [(&str, &str); 3] = [
    (
        "nca--withIpBlock2-networkpolicy2-IPv6.yaml",
        "newer API servers refuse it",
    ),
    ("popeye--d.yaml", "podSelector.podSelector: unknown field"),
    ("nca--testcase25-networkpolicy-calico-k8s.yaml", "another API"),
];

#[test]
fn every_published_policy_is_read_or_refused_for_its_known_fault() {
    let files: Vec<_> = fs::read_dir(require!(upstream_data("policy/wild")))
        .unwrap()
        .map(|e| e.unwrap().path())
        .collect();
    assert_eq!(files.len(), 54);
    for file in files {
        let listed = |list: &[(&str, &'static str)]| {
            list.iter()
                .find(|(name, _)| file.ends_with(name))
                .map(|entry| entry.1)
        };
        match (
            fairlead_manifests::load(std::slice::from_ref(&file)),
            listed(&REFUSED),
        ) {
            (Err(error), Some(cause)) => assert!(error.to_string().contains(cause), "{error}"),
            (Ok(snapshot), None) => {
                assert!(!snapshot.policies.is_empty(), "{}", file.display());
                let warnings = snapshot
                    .warnings
                    .iter()
                    .filter(|warning| warning.kind != DiagnosticKind::IgnoredRules)
                    .map(ToString::to_string)
                    .collect::<String>();
                assert!(
                    listed(&WARNED_OF).map_or(warnings.is_empty(), |cause| warnings.contains(cause)),
                    "{warnings}"
                );
            }
            (result, _) => panic!("{}: {result:?}", file.display()),
        }
    }
}
