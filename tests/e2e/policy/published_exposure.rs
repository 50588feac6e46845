//! The `exposure` of `matrix` against the exposure results that np-guard's netpol-analyzer publishes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use fairlead_manifests::{Purpose, Reader};
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Requirement, Selector};
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::{ClusterView, Matrix, Party};
use fairlead_testkit::{require, upstream_data};

/// A workload, a direction, its peers, and their ports. With no peers, the workload is not isolated.
type Line = (String, Direction, Option<PodQuery>, String);

#[test]
fn exposure_agrees_with_every_published_result() {
    let mut compared = 0;
    for root in [
        "policy/connectivity",
        "policy-more/connectivity",
        "cnp/connectivity",
    ] {
        for entry in fs::read_dir(require!(upstream_data(root)))
            .unwrap()
            .map(Result::unwrap)
        {
            if entry.file_name().to_string_lossy().starts_with("exposure_") {
                let case = entry.path();
                let text = fs::read_to_string(case.join("expected.txt")).unwrap();
                // One case is named for exposure, and has only its connections published.
                if let Some((_, published)) = text.split_once("Exposure Analysis Result:") {
                    assert_eq!(
                        ours(&case),
                        published.lines().filter_map(line).collect(),
                        "{}",
                        case.display()
                    );
                    compared += 1;
                }
            }
        }
    }
    assert!(compared >= 34, "{compared}");
}

fn ours(case: &Path) -> BTreeSet<Line> {
    let mut reader = Reader::new(Purpose::Analysis, None);
    reader.read_paths(&[case.join("manifests")]);
    let input = reader.finish().unwrap();
    let view = ClusterView::new(
        &input.namespaces,
        &input.policies,
        &input.pods,
        &input.inventory,
        Ports::NONE,
    )
    .with_cluster_policies(&input.cluster_policies, &input.peer_nodes);
    let mut lines = BTreeSet::new();
    for entry in Matrix::of(&view, None).exposure {
        // The analyser says nothing of policies that select no workload.
        let Party::Workloads(workloads) = &entry.subject else {
            continue;
        };
        for workload in workloads {
            let name = format!("{}[{}]", workload.name, workload.kind);
            for peer in &entry.peers {
                let Party::Pods(query) = peer else {
                    panic!("{peer}")
                };
                lines.insert((
                    name.clone(),
                    entry.direction,
                    Some(query.clone()),
                    entry.ports_text(),
                ));
            }
            // To the analyser, any rule of a cluster policy protects its subjects, even one that decides nothing.
            let has_rules = view.cluster.cluster_policies().iter().any(|policy| {
                !policy.rules[entry.direction].is_empty()
                    && view
                        .cluster
                        .is_selected(&policy.subject, view.groups[*workload].pods[0])
            });
            if entry.causes.is_empty() && !has_rules {
                lines.insert((name, entry.direction, None, String::new()));
            }
        }
    }
    lines
}

/// Lines about outside addresses repeat the connections, which another test compares.
fn line(text: &str) -> Option<Line> {
    if let Some((workload, direction)) = text.split_once(" is not protected on ") {
        let direction = if direction == "Egress" {
            Direction::Egress
        } else {
            Direction::Ingress
        };
        return Some((workload.into(), direction, None, String::new()));
    }
    let arrows = [("=>", Direction::Egress), ("<=", Direction::Ingress)];
    let ((workload, rest), direction) = arrows
        .into_iter()
        .find_map(|(arrow, direction)| Some((text.split_once(arrow)?, direction)))?;
    let (peer, ports) = rest.rsplit_once(" : ").unwrap();
    let query = match peer.trim() {
        peer if peer.ends_with("[External]") => return None,
        "entire-cluster" => PodQuery::default(),
        peer => {
            let (namespaces, pods) = peer.split_once("/[").unwrap();
            let namespaces = if namespaces.starts_with('[') {
                selector(namespaces)
            } else {
                Selector::from_iter([Requirement::equals(NAMESPACE_NAME_LABEL, namespaces)])
            };
            PodQuery {
                namespaces,
                pods: selector(pods),
            }
        }
    };
    Some((
        workload.trim().into(),
        direction,
        Some(query),
        in_our_words(ports),
    ))
}

fn in_our_words(ports: &str) -> String {
    // Every case that leaves ports out of the whole leaves out one TCP port.
    let gap = ports
        .strip_prefix("SCTP 1-65535,TCP 1-")
        .and_then(|rest| rest.strip_suffix("-65535,UDP 1-65535"));
    match gap.and_then(|gap| gap.split_once(',')) {
        Some((last, next)) => {
            let missing = last.parse::<u16>().unwrap() + 1;
            assert_eq!(next.parse(), Ok(missing + 1));
            format!("all ports except TCP {missing}")
        }
        None => ports
            .replace("All Connections", "all ports")
            .replace("No Connections", "none (denied)"),
    }
}

/// Reads `[all pods]`, or `[pod with {app=x,{Key:role,Operator:In,Values:[a b],}}]`.
fn selector(text: &str) -> Selector {
    let Some((_, terms)) = text.split_once(" with {") else {
        return Selector::default();
    };
    let mut terms = terms.strip_suffix("}]").unwrap().split(',');
    let mut requirements = Vec::new();
    while let Some(term) = terms.next() {
        if let Some((key, value)) = term.split_once('=') {
            requirements.push(Requirement::equals(key, value));
        } else if let Some(key) = term.strip_prefix("{Key:") {
            let operator = terms.next().unwrap();
            let values = terms.next().unwrap().strip_prefix("Values:[").unwrap();
            let values = values.trim_end_matches(']').split(' ').collect();
            let operator = match operator {
                "Operator:In" => Operator::In(values),
                "Operator:NotIn" => Operator::NotIn(values),
                "Operator:Exists" => Operator::Exists,
                "Operator:DoesNotExist" => Operator::DoesNotExist,
                other => panic!("{other}"),
            };
            requirements.push(Requirement {
                key: key.into(),
                operator,
            });
        }
    }
    requirements.into_iter().collect()
}
