//! Someone else changes our table. The agent is held with SIGSTOP meanwhile, so that flows can be opened
//! through the gap. Its resync is an hour away: only the kernel's notification can bring the repair.

use fairlead_testkit::pods::{Flow, Probe, Topology, Traffic, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::addresses::{TERMINATED, assert_alive, assert_resume_with_the_client, open};
use super::fixture::{Fixture, REPAIRS, suspend, tcp, udp};
use super::neighbours::{add_service, via_service};
use super::objects::*;
use super::ruleset::{self, TABLE, nft};

struct Scenario {
    fixture: Fixture,
    allowed: Vec<Probe>,
    /// By `web`'s ingress policy or by `client`'s egress policy. Their other ends are not isolated.
    forbidden: Vec<Probe>,
}

impl Scenario {
    fn new(mut fixture: Fixture) -> Self {
        let web = fixture.pod(1);
        let client = fixture.pod(2);
        let far = fixture.remote_pod(1);
        let stranger = fixture.outside(1);
        fixture.stage(link("client", "web", 80));
        fixture.stage([
            local("web", &web),
            local("client", &client),
            labelled(remote("far", &far), "client"),
        ]);
        fixture.apply([deny_all()]);
        let calls = |(from, to)| [tcp(from, to, 80), udp(from, to, 80)].concat();
        let allowed = [(&client, &web), (&far, &web), (&fixture.node, &web)]
            .map(calls)
            .concat();
        let forbidden = [(&stranger, &web), (&client, &stranger), (&client, &fixture.node)]
            .map(calls)
            .concat();
        let scenario = Self {
            fixture,
            allowed,
            forbidden,
        };
        scenario.assert_enforced();
        scenario
    }

    #[track_caller]
    fn assert_enforced(&self) {
        assert_answered(&self.allowed);
        assert_dropped(&self.forbidden);
    }

    /// Does the damage, calls `meanwhile`, and returns once the table is as it was.
    #[track_caller]
    fn tamper<T>(&self, damage: &str, meanwhile: impl FnOnce() -> T) -> T {
        let netns = self.fixture.netns();
        let repairs = self.fixture.count(REPAIRS);
        let intact = ruleset::contents(netns);
        suspend(self.fixture.agent());
        nft(netns, damage);
        let result = meanwhile();
        self.fixture.agent().signal(Signal::SIGCONT);
        wait_until("the repair to be counted", TIMEOUT, || {
            self.fixture.count(REPAIRS) > repairs
        });
        assert_eq!(ruleset::contents(netns), intact);
        self.assert_enforced();
        result
    }

    /// For damage that opens every pod. Returns the forbidden flows.
    #[track_caller]
    fn tamper_and_open_flows(&self, damage: &str) -> Vec<Flow> {
        let older = open(&self.allowed);
        let terminated_before = self.fixture.count(TERMINATED);
        let (newer, forbidden) = self.tamper(damage, || {
            assert_alive(&older);
            (open(&self.allowed), open(&self.forbidden))
        });
        wait_until("the terminated flows to be counted", TIMEOUT, || {
            self.fixture.count(TERMINATED) >= terminated_before + forbidden.len() as u64
        });
        assert_terminated(&forbidden);
        assert_alive(&older);
        assert_alive(&newer);
        forbidden
    }

    /// Keeps conntrack on without our table, as kube-proxy's rules do.
    fn with_service(mut self) -> Self {
        let to_web: Vec<_> = self.forbidden[..4].to_vec();
        add_service(&self.fixture, &to_web[0].server, 80);
        self.forbidden.extend(via_service(to_web));
        self
    }

    fn commands_for(&self, kind: &str, command: impl Fn(&str, &Value) -> Option<String>) -> String {
        let objects = ruleset::all(self.fixture.netns(), kind);
        let lines: Vec<_> = objects
            .iter()
            .filter_map(|object| command(object["name"].as_str()?, object))
            .collect();
        assert!(!lines.is_empty(), "no {kind} fits");
        lines.join("\n")
    }

    fn commands_for_base_chains(&self, command: impl Fn(&str) -> String) -> String {
        self.commands_for("chain", |name, chain| chain.get("hook").map(|_| command(name)))
    }
}

#[track_caller]
pub fn assert_terminated(flows: &[Flow]) {
    for flow in flows {
        assert!(!flow.reaches_client(), "the server is still heard on {flow}");
        assert!(!flow.reaches_server(), "the client is still heard on {flow}");
    }
}

#[test]
fn a_flushed_ruleset_returns_though_conntrack_went_with_it() {
    let scenario = Scenario::new(require!(Fixture::routed()));
    // Which end of an untracked UDP flow is the client, nothing can tell.
    let (tcp, udp): (Vec<_>, Vec<_>) = scenario
        .forbidden
        .iter()
        .cloned()
        .partition(|probe| matches!(probe.traffic, Traffic::Tcp(_)));
    let between_pods = &scenario.allowed[..2];
    let from_outside = &scenario.allowed[4..6];
    let older = open(&scenario.allowed);
    let (between_pods, from_outside, tcp, udp) = scenario.tamper("flush ruleset", || {
        assert_alive(&older);
        (open(between_pods), open(from_outside), open(&tcp), open(&udp))
    });
    assert_terminated(&tcp);
    assert!(udp.iter().all(|flow| !flow.reaches_server()));
    assert_alive(&older);
    assert_resume_with_the_client(&between_pods);
    assert_resume_with_the_client(&from_outside);
}

#[test]
fn an_untracked_connection_to_an_allowed_port_of_the_node_is_kept() {
    let mut fixture = require!(Fixture::routed());
    let client = fixture.pod(1);
    let node = fixture.node.clone();
    let [exempt, by_policy, forbidden] = [53, 80, 81].map(|port| open(&tcp(&client, &node, port)));
    fixture.spec = fixture.spec.clone().flag("--allow-to-node", "53/tcp");
    fixture.apply([
        local("client", &client),
        egress("http", "client", json!([{"ports": [{"port": 80}]}])),
    ]);
    assert_terminated(&forbidden);
    assert_alive(&exempt);
    assert_alive(&by_policy);
}

#[test]
fn a_deleted_or_dormant_table_returns_and_forbidden_flows_are_terminated() {
    let scenario = Scenario::new(require!(Fixture::routed())).with_service();
    scenario.tamper_and_open_flows(&format!("delete table {TABLE}"));
    scenario.tamper_and_open_flows(&format!("flush table {TABLE}"));
    scenario.tamper_and_open_flows(&format!("add table {TABLE} {{ flags dormant; }}"));
}

#[test]
fn an_inserted_accept_goes_and_forbidden_flows_are_terminated_until_a_policy_allows_them() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut scenario = Scenario::new(require!(Fixture::new(topology))).with_service();
        let cut = scenario.tamper_and_open_flows(
            &scenario.commands_for_base_chains(|name| format!("insert rule {TABLE} {name} accept")),
        );

        scenario.fixture.apply([
            ingress("open", "web", json!([{}])),
            egress("out", "client", json!([{}])),
        ]);
        for flow in cut {
            wait_until(&format!("{flow} to resume"), TIMEOUT, || flow.reaches_server());
        }
    }
}

#[test]
fn deleted_and_added_elements_are_repaired() {
    let scenario = Scenario::new(require!(Fixture::routed()));
    let delete_all = |name: &str, object: &Value| {
        let keys = object["elem"]
            .as_array()?
            .iter()
            .map(|element| element.get(0).unwrap_or(element).as_str());
        let keys = keys.collect::<Option<Vec<_>>>()?.join(", ");
        Some(format!("delete element {TABLE} {name} {{ {keys} }}"))
    };
    let lose_jumps = scenario.commands_for("map", delete_all);
    // A second set lists the isolated pods, so that losing one element closes a pod and does not open it.
    scenario.tamper(&lose_jumps, || {
        assert_dropped(&[&scenario.forbidden, &scenario.allowed[..8]].concat())
    });
    let lose_isolation = scenario.commands_for("set", |name, set| {
        delete_all(name, set).filter(|_| name.starts_with("isolated"))
    });
    scenario.tamper_and_open_flows(&format!("{lose_jumps}\n{lose_isolation}"));

    let older = open(&scenario.allowed);
    let lose_peers = scenario.commands_for("set", |name, set| {
        delete_all(name, set).filter(|_| name.starts_with("pods"))
    });
    scenario.tamper(&lose_peers, || assert_dropped(&scenario.allowed[..8]));
    assert_alive(&older);

    let intruder = &scenario.forbidden[..8];
    let add_peer = scenario.commands_for("set", |name, _| {
        let family = ["pods4", "pods6"]
            .iter()
            .position(|prefix| name.starts_with(prefix))?;
        Some(format!(
            "add element {TABLE} {name} {{ {} }}",
            intruder[family].source
        ))
    });
    let terminated_before = scenario.fixture.count(TERMINATED);
    let flows = scenario.tamper(&add_peer, || open(intruder));
    wait_until("the terminated flows to be counted", TIMEOUT, || {
        scenario.fixture.count(TERMINATED) >= terminated_before + flows.len() as u64
    });
    assert_terminated(&flows);
}

#[test]
fn a_changed_chain_policy_and_a_foreign_chain_in_our_table_are_repaired() {
    let scenario = Scenario::new(require!(Fixture::routed()));
    let older = open(&scenario.allowed);
    let between_pods = &scenario.allowed[..4];
    let bystander = scenario.fixture.pod(3);
    let far = scenario.fixture.outside(2);
    let unisolated = tcp(&bystander, &far, 80);
    let drop_by_default =
        scenario.commands_for_base_chains(|name| format!("add chain {TABLE} {name} {{ policy drop; }}"));
    scenario.tamper(&drop_by_default, || assert_dropped(&unisolated));
    assert_answered(&unisolated);

    let blockade =
        format!("add chain {TABLE} blockade {{ type filter hook forward priority 0; policy drop; }}");
    scenario.tamper(&blockade, || assert_dropped(between_pods));
    assert_alive(&older);
}
