//! Someone else changes our table. The agent is held with SIGSTOP meanwhile, so that flows can be opened
//! through the gap. Its resync is an hour away: only the kernel's announcement can bring the repair.

use fairlead_testkit::pods::{Flow, Probe, Traffic, Wiring, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::addresses::{CUT, assert_alive, assert_resume_with_the_client, open};
use super::bed::{Bed, REPAIRS, hold, tcp, udp};
use super::neighbours::{add_service, via_service};
use super::objects::*;
use super::ruleset::{self, TABLE, nft};

struct Scene {
    bed: Bed,
    allowed: Vec<Probe>,
    /// By `web`'s ingress policy or by `client`'s egress policy. Their other ends are not isolated.
    forbidden: Vec<Probe>,
}

impl Scene {
    fn new(mut bed: Bed) -> Self {
        let (web, client, far, stranger) = (bed.pod(1), bed.pod(2), bed.remote_pod(1), bed.outside(1));
        bed.stage(link("client", "web", 80));
        bed.stage([
            local("web", &web),
            local("client", &client),
            labelled(remote("far", &far), "client"),
        ]);
        bed.apply([deny_all()]);
        let calls = |(from, to)| [tcp(from, to, 80), udp(from, to, 80)].concat();
        let allowed = [(&client, &web), (&far, &web), (&bed.node, &web)]
            .map(calls)
            .concat();
        let forbidden = [(&stranger, &web), (&client, &stranger), (&client, &bed.node)]
            .map(calls)
            .concat();
        let scene = Self {
            bed,
            allowed,
            forbidden,
        };
        scene.assert_enforced();
        scene
    }

    #[track_caller]
    fn assert_enforced(&self) {
        assert_answered(&self.allowed);
        assert_dropped(&self.forbidden);
    }

    /// Does the damage, calls `meanwhile`, and returns once the table is as it was.
    #[track_caller]
    fn suffer<T>(&self, damage: &str, meanwhile: impl FnOnce() -> T) -> T {
        let (netns, repairs) = (self.bed.netns(), self.bed.count(REPAIRS));
        let intact = ruleset::contents(netns);
        hold(self.bed.agent());
        nft(netns, damage);
        let result = meanwhile();
        self.bed.agent().signal(Signal::SIGCONT);
        wait_until("the repair to be counted", TIMEOUT, || {
            self.bed.count(REPAIRS) > repairs
        });
        assert_eq!(ruleset::contents(netns), intact);
        self.assert_enforced();
        result
    }

    /// For damage that opens every pod. Returns the forbidden flows.
    #[track_caller]
    fn suffer_opening(&self, damage: &str) -> Vec<Flow> {
        let (older, cuts) = (open(&self.allowed), self.bed.count(CUT));
        let (newer, forbidden) = self.suffer(damage, || {
            assert_alive(&older);
            (open(&self.allowed), open(&self.forbidden))
        });
        wait_until("the cuts to be counted", TIMEOUT, || {
            self.bed.count(CUT) >= cuts + forbidden.len() as u64
        });
        assert_cut(&forbidden);
        assert_alive(&older);
        assert_alive(&newer);
        forbidden
    }

    /// Keeps conntrack on without our table, as kube-proxy's rules do.
    fn with_service(mut self) -> Self {
        let to_web: Vec<_> = self.forbidden[..4].to_vec();
        add_service(&self.bed, &to_web[0].server, 80);
        self.forbidden.extend(via_service(to_web));
        self
    }

    fn for_each(&self, kind: &str, command: impl Fn(&str, &Value) -> Option<String>) -> String {
        let objects = ruleset::all(self.bed.netns(), kind);
        let lines: Vec<_> = objects
            .iter()
            .filter_map(|object| command(object["name"].as_str()?, object))
            .collect();
        assert!(!lines.is_empty(), "no {kind} fits");
        lines.join("\n")
    }

    fn for_each_base_chain(&self, command: impl Fn(&str) -> String) -> String {
        self.for_each("chain", |name, chain| chain.get("hook").map(|_| command(name)))
    }
}

#[track_caller]
pub fn assert_cut(flows: &[Flow]) {
    for flow in flows {
        assert!(!flow.reaches_client(), "the server is still heard on {flow}");
        assert!(!flow.reaches_server(), "the client is still heard on {flow}");
    }
}

#[test]
fn a_flushed_ruleset_returns_though_conntrack_went_with_it() {
    let scene = Scene::new(require!(Bed::routed()));
    // Which end of an untracked UDP flow is the client, nothing can tell.
    let (tcp, udp): (Vec<_>, Vec<_>) = scene
        .forbidden
        .iter()
        .cloned()
        .partition(|probe| matches!(probe.traffic, Traffic::Tcp(_)));
    let (between_pods, from_afar) = (&scene.allowed[..2], &scene.allowed[4..6]);
    let older = open(&scene.allowed);
    let (between_pods, from_afar, tcp, udp) = scene.suffer("flush ruleset", || {
        assert_alive(&older);
        (open(between_pods), open(from_afar), open(&tcp), open(&udp))
    });
    assert_cut(&tcp);
    assert!(udp.iter().all(|flow| !flow.reaches_server()));
    assert_alive(&older);
    assert_resume_with_the_client(&between_pods);
    assert_resume_with_the_client(&from_afar);
}

#[test]
fn an_untracked_connection_to_an_allowed_port_of_the_node_is_kept() {
    let mut bed = require!(Bed::routed());
    let (client, node) = (bed.pod(1), bed.node.clone());
    let [exempt, by_policy, forbidden] = [53, 80, 81].map(|port| open(&tcp(&client, &node, port)));
    bed.spec = bed.spec.clone().flag("--allow-to-node", "53/tcp");
    bed.apply([
        local("client", &client),
        egress("http", "client", json!([{"ports": [{"port": 80}]}])),
    ]);
    assert_cut(&forbidden);
    assert_alive(&exempt);
    assert_alive(&by_policy);
}

#[test]
fn a_deleted_or_dormant_table_returns_and_forbidden_flows_are_cut() {
    let scene = Scene::new(require!(Bed::routed())).with_service();
    scene.suffer_opening(&format!("delete table {TABLE}"));
    scene.suffer_opening(&format!("flush table {TABLE}"));
    scene.suffer_opening(&format!("add table {TABLE} {{ flags dormant; }}"));
}

#[test]
fn an_inserted_accept_goes_and_forbidden_flows_are_cut_until_a_policy_allows_them() {
    for wiring in [Wiring::Routed, Wiring::Bridged] {
        let mut scene = Scene::new(require!(Bed::new(wiring))).with_service();
        let cut = scene
            .suffer_opening(&scene.for_each_base_chain(|name| format!("insert rule {TABLE} {name} accept")));

        scene.bed.apply([
            ingress("open", "web", json!([{}])),
            egress("out", "client", json!([{}])),
        ]);
        for flow in cut {
            wait_until(&format!("{flow} to resume"), TIMEOUT, || flow.reaches_server());
        }
    }
}

#[test]
fn deleted_and_added_elements_are_put_right() {
    let scene = Scene::new(require!(Bed::routed()));
    let delete_all = |name: &str, object: &Value| {
        let keys = object["elem"]
            .as_array()?
            .iter()
            .map(|element| element.get(0).unwrap_or(element).as_str());
        let keys = keys.collect::<Option<Vec<_>>>()?.join(", ");
        Some(format!("delete element {TABLE} {name} {{ {keys} }}"))
    };
    let lose_jumps = scene.for_each("map", delete_all);
    // A second set lists the isolated pods, so that losing one element closes a pod and does not open it.
    scene.suffer(&lose_jumps, || {
        assert_dropped(&[&scene.forbidden, &scene.allowed[..8]].concat())
    });
    let lose_isolation = scene.for_each("set", |name, set| {
        delete_all(name, set).filter(|_| name.starts_with("isolated"))
    });
    scene.suffer_opening(&format!("{lose_jumps}\n{lose_isolation}"));

    let older = open(&scene.allowed);
    let lose_peers = scene.for_each("set", |name, set| {
        delete_all(name, set).filter(|_| name.starts_with("pods"))
    });
    scene.suffer(&lose_peers, || assert_dropped(&scene.allowed[..8]));
    assert_alive(&older);

    let intruder = &scene.forbidden[..8];
    let add_peer = scene.for_each("set", |name, _| {
        let family = ["pods4", "pods6"]
            .iter()
            .position(|prefix| name.starts_with(prefix))?;
        Some(format!(
            "add element {TABLE} {name} {{ {} }}",
            intruder[family].source
        ))
    });
    let cuts = scene.bed.count(CUT);
    let flows = scene.suffer(&add_peer, || open(intruder));
    wait_until("the cuts to be counted", TIMEOUT, || {
        scene.bed.count(CUT) >= cuts + flows.len() as u64
    });
    assert_cut(&flows);
}

#[test]
fn a_changed_chain_policy_and_a_foreign_chain_in_our_table_are_put_right() {
    let scene = Scene::new(require!(Bed::routed()));
    let (older, between_pods) = (open(&scene.allowed), &scene.allowed[..4]);
    let (bystander, far) = (scene.bed.pod(3), scene.bed.outside(2));
    let unisolated = tcp(&bystander, &far, 80);
    let drop_by_default =
        scene.for_each_base_chain(|name| format!("add chain {TABLE} {name} {{ policy drop; }}"));
    scene.suffer(&drop_by_default, || assert_dropped(&unisolated));
    assert_answered(&unisolated);

    let blockade =
        format!("add chain {TABLE} blockade {{ type filter hook forward priority 0; policy drop; }}");
    scene.suffer(&blockade, || assert_dropped(between_pods));
    assert_alive(&older);
}
