//! A sample of the cases with real packets, on two nodes that have an agent each.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use fairlead_testkit::kubelet::TwoNodes;
use fairlead_testkit::pods::{Host, Outcome, Traffic, send};
use fairlead_testkit::{Agent, TIMEOUT, require, wait_until};
use serde_json::Value;

use super::cases::{FILES, Flow, Step, Suite};

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");
/// This case's policy selects a pod of the second node.
const SECOND_NODE_CASE: usize = 1;
/// Pods of both nodes are isolated, or of the second alone.
const ACROSS_NODES: [usize; 4] = [3, 199, 200, 218];
/// An `ipBlock` with `except` each way, a named UDP port, and a range of SCTP ports.
const PEERS_AND_PORTS: [usize; 4] = [21, 31, 138, 173];
/// Policies, namespaces and pods are created, updated and deleted between steps.
const SEVERAL_STEPS: [usize; 5] = [195, 196, 198, 223, 229];

#[test]
fn packets_between_two_nodes_agree_with_a_sample_of_the_cases() {
    let ipv4 = require!(Suite::load(FILES[0]));
    let ipv6 = require!(Suite::load(FILES[1]));
    let mut fixture = Fixture::new(require!(TwoNodes::start()));

    fixture.start_agent("n1");
    fixture.replay(&ipv4, &ipv4.start, "the start");
    let step = &ipv4.cases[SECOND_NODE_CASE].steps[0];
    let flows = ipv4.flows(step);
    fixture.apply(&ipv4, step);
    fixture.wait_for_verdicts(&flows, allowed_by_first_node, "one agent");
    assert_eq!(
        fixture.mismatches(&flows, allowed).len(),
        89,
        "a missing second agent must show"
    );
    fixture.start_agent("n2");
    fixture.wait_for_verdicts(&flows, allowed, "two agents");

    for suite in [&ipv4, &ipv6] {
        let mut steps = 0;
        let mut compared = 0;
        for number in [&ACROSS_NODES[..], &PEERS_AND_PORTS, &SEVERAL_STEPS].concat() {
            // With every flow open first, no denial can be left over from the last case.
            fixture.replay(suite, &suite.start, "the start");
            let case = &suite.cases[number];
            for (index, step) in case.steps.iter().enumerate() {
                compared += fixture.replay(
                    suite,
                    step,
                    &format!("case {number} ({}), step {index}", case.description),
                );
                steps += 1;
            }
        }
        assert_eq!((steps, compared), (21, 9_300));
    }
}

type Expectation = fn(&Flow<'_>) -> bool;

fn allowed(flow: &Flow<'_>) -> bool {
    flow.expected.allowed
}

fn allowed_by_first_node(flow: &Flow<'_>) -> bool {
    (flow.expected.egress || flow.from.node != "n1") && (flow.expected.ingress || flow.to.node != "n1")
}

struct Fixture {
    agents: Vec<Agent>,
    hosts: BTreeMap<IpAddr, Host>,
    objects: Vec<Value>,
    policies: usize,
    cluster: TwoNodes,
}

impl Fixture {
    fn new(cluster: TwoNodes) -> Self {
        Self {
            agents: Vec::new(),
            hosts: BTreeMap::new(),
            objects: Vec::new(),
            policies: 0,
            cluster,
        }
    }

    fn start_agent(&mut self, node: &str) {
        self.agents
            .push(self.cluster.agent(node, FAIRLEAD).roles("policy").start());
    }

    /// Returns the number of flows compared.
    fn replay(&mut self, suite: &Suite, step: &Step, label: &str) -> usize {
        let flows = suite.flows(step);
        self.apply(suite, step);
        self.wait_for_verdicts(&flows, allowed, label);
        flows.len()
    }

    /// Writes only what differs from the last step.
    fn apply(&mut self, suite: &Suite, step: &Step) {
        for pod in &step.pods {
            self.hosts
                .entry(pod.ip)
                .or_insert_with(|| self.cluster.attach(&pod.node, pod.ip));
        }
        let objects = suite.objects(step);
        let api = self.cluster.api();
        // No controller is here to finish a namespace's deletion, so it is only emptied.
        for old in self.objects.iter().filter(|old| old["kind"] != "Namespace") {
            if !objects.iter().any(|new| key(new) == key(old)) {
                api.delete(old);
            }
        }
        for object in objects.iter().filter(|object| !self.objects.contains(object)) {
            api.apply(object);
            if object["kind"] == "Namespace" {
                self.cluster
                    .create_default_account(object["metadata"]["name"].as_str().unwrap());
            }
        }
        self.objects = objects;
        self.policies = step.policies.len();
    }

    /// Two rounds of probes in a row must match, since one could span a change of the rules.
    fn wait_for_verdicts(&self, flows: &[Flow<'_>], expectation: Expectation, label: &str) {
        for agent in &self.agents {
            wait_until("an agent to have the step's policies", TIMEOUT, || {
                agent.metric("fairlead_policies") == Some(self.policies as f64) && agent.is_ready()
            });
        }
        let deadline = Instant::now() + TIMEOUT;
        wait_until(label, 2 * TIMEOUT, || {
            let wrong = (0..2)
                .map(|_| self.mismatches(flows, expectation))
                .find(|wrong| !wrong.is_empty());
            let Some(wrong) = wrong else { return true };
            assert!(Instant::now() < deadline, "{label}:\n{}", wrong.join("\n"));
            false
        });
    }

    fn mismatches(&self, flows: &[Flow<'_>], expectation: Expectation) -> Vec<String> {
        let probes = |flow: &Flow<'_>| {
            self.hosts[&flow.from.ip].probes(&self.hosts[&flow.to.ip], Traffic::new(flow.protocol, flow.port))
        };
        let outcomes = send(&flows.iter().flat_map(probes).collect::<Vec<_>>());
        assert_eq!(outcomes.len(), flows.len());
        let expected = |flow| {
            if expectation(flow) {
                Outcome::Answered
            } else {
                Outcome::Dropped
            }
        };
        (flows.iter().zip(outcomes))
            .filter(|(flow, outcome)| *outcome != expected(flow))
            .map(|(flow, outcome)| format!("{flow}: {outcome:?}"))
            .collect()
    }
}

fn key(object: &Value) -> [&Value; 3] {
    [
        &object["kind"],
        &object["metadata"]["namespace"],
        &object["metadata"]["name"],
    ]
}
