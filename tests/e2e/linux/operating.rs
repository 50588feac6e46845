//! What an operator sees and switches on a node: denials, modes, `status` and `explain --live`.

use std::fs;

use fairlead_testkit::pods::{Host, Outcome, Probe, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_for, wait_until};
use serde_json::{Value, json};

use super::fixture::{FAIRLEAD, Fixture, tcp, udp, wait_for_all};
use super::objects::*;
use super::ruleset::{self, nft};

struct Shop {
    fixture: Fixture,
    web: Host,
    client: Host,
    allowed: Vec<Probe>,
    forbidden: Vec<Probe>,
}

impl Shop {
    fn new(mut fixture: Fixture) -> Self {
        let web = fixture.pod(1);
        let client = fixture.pod(2);
        fixture.spec = fixture.spec.clone().flag("--resync", "200ms");
        fixture.stage([local("web", &web), local("client", &client)]);
        fixture.apply([ingress(
            "only-80",
            "web",
            json!([{"from": [pods("client")], "ports": [{"port": 80}]}]),
        )]);
        Self {
            allowed: tcp(&client, &web, 80),
            forbidden: udp(&client, &web, 81),
            fixture,
            web,
            client,
        }
    }

    fn label(&mut self, mode: &str) {
        let mut node = node();
        node["metadata"]["labels"] = json!({"fairlead/mode": mode});
        self.fixture.stage([node]);
        self.fixture.write();
    }

    fn denied(&self, mode: &str) -> u64 {
        self.fixture.count(&format!(
            r#"fairlead_denied_packets_total{{namespace="default",direction="ingress",mode="{mode}"}}"#
        ))
    }

    /// The exit code, and the output.
    fn run(&self, arguments: &str) -> (i32, String) {
        let output = self
            .fixture
            .netns()
            .command(FAIRLEAD)
            .args(arguments.split(' '))
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    fn status(&self, flags: &str) -> (i32, String) {
        self.run(&format!(
            "status --state-dir {}{flags}",
            self.fixture.spec.state_dir().display()
        ))
    }

    fn wait_for_state(&self, pod: &str, state: &str) -> Value {
        wait_for(&format!("{pod} to be {state}"), TIMEOUT, || {
            let status: Value = serde_json::from_str(&self.status(" -o json").1).ok()?;
            let is_it = |entry: &Value| entry["pod"] == pod && entry["state"] == state;
            status["policy"]["pods"]
                .as_array()?
                .iter()
                .any(is_it)
                .then_some(status)
        })
    }
}

#[test]
fn denials_are_all_counted_and_logged_by_name_at_a_bounded_rate() {
    let shop = Shop::new(require!(Fixture::routed()));
    assert_answered(&shop.allowed);
    assert_dropped(&shop.forbidden);
    for address in shop.client.addresses() {
        let line = shop
            .fixture
            .agent()
            .wait_for_log(&["denied", &address.to_string()]);
        let fields = ["source_pod", "destination_pod", "port", "direction", "policies"]
            .map(|key| line[key].as_str().unwrap());
        assert_eq!(
            fields,
            [
                "default/client",
                "default/web",
                "81/udp",
                "ingress",
                "default/only-80"
            ]
        );
    }
    wait_until("the probes to be counted", TIMEOUT, || {
        shop.denied("enforce") >= 2
    });

    let before = shop.denied("enforce");
    let started = std::time::Instant::now();
    let socket = shop
        .client
        .netns()
        .enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))
        .unwrap();
    for port in 1000..2000 {
        socket.send_to(b"x", (shop.web.addresses()[0], port)).unwrap();
    }
    wait_until("the flood to be counted", TIMEOUT, || {
        shop.denied("enforce") >= before + 1000
    });
    let lines = shop
        .fixture
        .agent()
        .logs()
        .iter()
        .filter(|line| line["message"] == "denied")
        .count() as u64;
    assert!(
        lines <= before + 20 + 10 * (started.elapsed().as_secs() + 1),
        "{lines}"
    );
}

#[test]
fn the_nodes_label_switches_the_mode_and_outlasts_a_reboot() {
    let mut shop = Shop::new(require!(Fixture::routed()));
    shop.label("audit");
    wait_for_all(&shop.forbidden, Outcome::Answered);
    shop.fixture
        .agent()
        .wait_for_log(&["would deny", "default/client", "81/udp"]);
    wait_until("the audit's count", TIMEOUT, || shop.denied("audit") > 0);
    assert_eq!(
        shop.wait_for_state("default/web", "audited")["policy"]["modeIsFromLabel"],
        true
    );
    assert_eq!(shop.fixture.count("fairlead_pods_unenforced"), 0);

    // A value that is no mode leaves the flag's in force.
    shop.label("enforcing");
    wait_for_all(&shop.forbidden, Outcome::Dropped);
    shop.fixture
        .agent()
        .wait_for_log(&["is not enforce, audit or off"]);

    shop.label("off");
    wait_for_all(&shop.forbidden, Outcome::Answered);
    shop.wait_for_state("default/web", "off");
    assert!(ruleset::all(shop.fixture.netns(), "chain").is_empty() && shop.fixture.agent().is_ready());

    shop.fixture.stop();
    nft(shop.fixture.netns(), "flush ruleset");
    let blind = shop
        .fixture
        .spec
        .clone()
        .manifests(shop.fixture.netns().dir().join("unreadable"))
        .start();
    blind.wait_for_log(&["it is restored"]);
    assert_answered(&shop.forbidden);
}

#[test]
fn an_audit_can_be_limited_to_some_namespaces() {
    let mut fixture = require!(Fixture::routed());
    let tried = fixture.pod(1);
    let kept = fixture.pod(2);
    let stranger = fixture.outside(1);
    fixture.spec = fixture
        .spec
        .clone()
        .flag("--mode", "audit")
        .flag("--audit-namespaces", "comparison");
    let closed = |namespace: &str| for_all(ingress(&format!("{namespace}/closed"), "", json!([])));
    fixture.apply([
        local("comparison/a", &tried),
        local("shop/a", &kept),
        closed("comparison"),
        closed("shop"),
    ]);
    assert_answered(&tcp(&stranger, &tried, 80));
    assert_dropped(&tcp(&stranger, &kept, 80));
}

#[test]
fn status_shows_each_role_and_pod_and_knows_a_dead_agent() {
    let mut shop = Shop::new(require!(Fixture::routed()));
    shop.wait_for_state("default/web", "in-force");
    wait_until("a healthy status", TIMEOUT, || shop.status("").0 == 0);
    insta::assert_snapshot!(shop.status("").1.replace(env!("CARGO_PKG_VERSION"), "VERSION"));

    shop.fixture
        .netns()
        .run("ip link add cilium_host type veth peer name cilium_net");
    let status = shop.wait_for_state("default/web", "unenforced");
    assert!(
        status["roles"][0]["lastError"]["message"]
            .as_str()
            .unwrap()
            .contains("Cilium"),
        "{status}"
    );
    let (code, text) = shop.status("");
    assert!(code == 1 && text.contains("NOT IN FORCE: Cilium"), "{text}");

    shop.fixture.stop();
    let (code, text) = shop.status("");
    assert!(code == 2 && text.contains("no agent is running"), "{text}");
}

#[test]
fn explain_live_follows_the_kernel_and_not_the_policies() {
    let shop = Shop::new(require!(Fixture::routed()));
    let by_name = format!(
        "explain --live -f {} --from client --to web --port",
        shop.fixture.manifest().display()
    );
    let by_address = format!(
        "explain --live --from {} --to {} --port",
        shop.client.addresses()[0],
        shop.web.addresses()[0]
    );
    let codes = || {
        ["80", "81/udp"]
            .map(|port| [&by_name, &by_address].map(|command| shop.run(&format!("{command} {port}")).0))
    };
    assert_eq!(codes(), [[0, 0], [1, 1]]);
    let (_, text) = shop.run(&format!("{by_address} 81/udp"));
    assert!(
        text.contains("Egress: no rule of this node applies\nIngress: denied by rule"),
        "{text}"
    );

    // The rules see a Service's pod and target port, and never its cluster IP.
    let services = shop.fixture.netns().dir().join("services.json");
    let ports =
        json!([{"name": "a", "port": 8000, "targetPort": 80}, {"name": "b", "port": 80, "targetPort": 82}]);
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"clusterIP": "198.19.0.80", "selector": {"app": "web"}, "ports": ports}});
    fs::write(&services, service.to_string()).unwrap();
    let to_cluster_ip = format!(
        "explain --live -f {} -f {} --from {} --to 198.19.0.80 --port",
        shop.fixture.manifest().display(),
        services.display(),
        shop.client.addresses()[0]
    );
    assert_eq!(
        [8000, 80].map(|port| shop.run(&format!("{to_cluster_ip} {port}")).0),
        [0, 1]
    );

    shop.fixture.agent().signal(Signal::SIGSTOP);
    nft(
        shop.fixture.netns(),
        "insert rule inet fairlead to_pod udp dport 81 accept",
    );
    assert_answered(&shop.forbidden);
    assert_eq!(codes(), [[0, 0], [0, 0]]);
    nft(
        shop.fixture.netns(),
        "insert rule inet fairlead to_pod meta mark 7 drop",
    );
    assert_eq!(codes(), [[2, 2], [2, 2]]);
    shop.fixture.agent().signal(Signal::SIGCONT);
}

#[test]
fn a_table_is_guarded_even_while_the_saved_plan_is_behind_and_the_source_is_down() {
    let mut shop = Shop::new(require!(Fixture::routed()));
    shop.fixture.stop();
    fs::write(shop.fixture.spec.state_dir().join("policy.behind"), "").unwrap();
    let blind = shop
        .fixture
        .spec
        .clone()
        .manifests(shop.fixture.netns().dir().join("unreadable"))
        .start();
    blind.wait_for_log(&["unreadable"]);
    nft(shop.fixture.netns(), "flush ruleset");
    blind.wait_for_log(&["it is restored"]);
    assert_dropped(&shop.forbidden);
    assert_answered(&shop.allowed);
}

#[test]
fn a_restart_with_other_settings_is_no_drift_and_terminates_nothing() {
    let mut shop = Shop::new(require!(Fixture::routed()));
    let older = super::addresses::open(&shop.allowed);
    shop.fixture.apply([ingress("only-80", "web", json!([]))]);
    wait_until("the plan to be saved", TIMEOUT, || {
        !shop.fixture.spec.state_dir().join("policy.behind").exists()
    });
    shop.fixture.stop();
    shop.fixture.spec = shop.fixture.spec.clone().flag("--allow-to-node", "53/udp");
    shop.fixture.apply([]);
    assert_dropped(&shop.allowed);
    assert_eq!(shop.fixture.count(super::fixture::REPAIRS), 0);
    super::addresses::assert_alive(&older);
}
