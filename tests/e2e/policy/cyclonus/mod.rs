//! The test cases that cyclonus generates, against the verdicts of its own matcher.

mod cases;
mod two_nodes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_manifests::{Reader, Snapshot};
use fairlead_model::ports::Ports;
use fairlead_policy_engine::{Cluster, Connection, TrafficPeer, evaluate};
use fairlead_testkit::hns::{self, ParsedEndpoint, Verdict, presets};
use fairlead_testkit::require;
use serde_json::json;

use self::cases::{FILES, Flow, Step, Suite, Verdicts};

#[test]
fn the_evaluator_agrees_with_every_step_of_all_230_cases() {
    for file in FILES {
        replay(&require!(Suite::load(file)), verdicts_by_evaluator);
    }
}

#[test]
fn the_compiled_acls_agree_with_every_step_of_all_230_cases() {
    for file in FILES {
        replay(&require!(Suite::load(file)), verdicts_by_acls);
    }
}

fn replay(suite: &Suite, verdicts_of: fn(Snapshot, &[Flow<'_>]) -> Vec<Verdicts>) {
    let mut steps = 0;
    let mut compared = 0;
    for (number, case) in suite.cases.iter().enumerate() {
        for (index, step) in case.steps.iter().enumerate() {
            let flows = suite.flows(step);
            for (flow, verdicts) in flows.iter().zip(verdicts_of(snapshot(suite, step), &flows)) {
                assert_eq!(
                    verdicts, flow.expected,
                    "case {number} ({}), step {index}: {flow}",
                    case.description
                );
                compared += 1;
            }
            steps += 1;
        }
    }
    assert_eq!((suite.cases.len(), steps, compared), (230, 256, 111_036));
}

fn snapshot(suite: &Suite, step: &Step) -> Snapshot {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": suite.objects(step)});
    let mut reader = Reader::default();
    reader.read_text("cyclonus.json", &list.to_string());
    reader.finish().unwrap()
}

fn verdicts_by_evaluator(snapshot: Snapshot, flows: &[Flow<'_>]) -> Vec<Verdicts> {
    let cluster = Cluster::new(&snapshot.namespaces, &snapshot.policies);
    let pods: BTreeMap<_, _> = snapshot.pods.iter().map(|pod| (pod.addresses[0], pod)).collect();
    let party = |ip| TrafficPeer::Pod(pods[&ip], Some(ip));
    let verdicts_of = |flow: &Flow<'_>| {
        let Flow {
            from,
            to,
            protocol,
            port,
            ..
        } = *flow;
        let verdict = evaluate(
            &cluster,
            &Connection {
                from: party(from.ip),
                to: party(to.ip),
                protocol,
                port,
            },
        );
        Verdicts {
            egress: verdict.egress.allows(),
            ingress: verdict.ingress.allows(),
            allowed: verdict.allowed(),
        }
    };
    flows.iter().map(verdicts_of).collect()
}

fn verdicts_by_acls(snapshot: Snapshot, flows: &[Flow<'_>]) -> Vec<Verdicts> {
    let endpoints = endpoints(&snapshot);
    let verdicts_of = |flow: &Flow<'_>| {
        let allows = |own: IpAddr, direction: &str, peer: IpAddr| {
            let packet = format!(
                "{direction} {peer} {}/{}",
                flow.port,
                flow.protocol.name().to_lowercase()
            );
            let verdict = endpoints[&own].evaluate(&packet.parse().unwrap()).unwrap();
            assert_ne!(verdict, Verdict::Unmatched, "{flow}");
            verdict == Verdict::Allowed
        };
        let egress = allows(flow.from.ip, "out", flow.to.ip);
        let ingress = allows(flow.to.ip, "in", flow.from.ip);
        Verdicts {
            egress,
            ingress,
            allowed: egress && ingress,
        }
    };
    flows.iter().map(verdicts_of).collect()
}

/// Each pod's endpoint, with the ACLs of AKS and those that its own node compiles.
fn endpoints(snapshot: &Snapshot) -> BTreeMap<IpAddr, ParsedEndpoint> {
    let mut endpoints = BTreeMap::new();
    for node in ["n1", "n2"] {
        let plan =
            fairlead_policy_engine::compile(snapshot.clone().into_changes(node), &BTreeSet::new()).unwrap();
        for pod in plan.endpoints.values() {
            let acls = fairlead_hns::policies(&fairlead_hns::compile(&plan, &pod.profile, &Ports::NONE));
            let ours: Vec<hns::Policy> = serde_json::from_value(json!(acls)).unwrap();
            let address = *pod.addresses.first().unwrap();
            let endpoint = hns::pod_endpoint(&[&address.to_string()], [presets::aks(), ours].concat());
            endpoints.insert(address, ParsedEndpoint::new(&endpoint).unwrap());
        }
    }
    endpoints
}
