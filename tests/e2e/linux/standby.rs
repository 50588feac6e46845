//! Standing by for Azure NPM, whose stand-in is a pod's status and chains that drop one port.

use std::fs;
use std::time::Duration;

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::pods::{Host, Outcome, Probe, assert_answered, assert_dropped, probe_during};
use fairlead_testkit::{Agent, AgentSpec, ApiServer, TIMEOUT, holds_for, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{FAIRLEAD, Fixture, udp, wait_for_all};
use super::objects::*;
use super::ruleset::{self, writes_during};
use crate::npm::stand_in::{crashed_npm, running_npm, wait_standing_by};

const DAY_SECONDS: u64 = 86400;
const QUIET_PERIOD: Duration = Duration::from_millis(1500);
const NPM_RULES: [&str; 3] = [
    ":AZURE-NPM - [0:0]",
    "-A FORWARD -m conntrack --ctstate NEW -j AZURE-NPM",
    "-A AZURE-NPM -p udp --dport 81 -j DROP",
];

struct Shop {
    fixture: Fixture,
    iptables: Iptables,
    spec: AgentSpec,
    client: Host,
    objects: [Value; 2],
    allowed: Vec<Probe>,
    /// By NPM and by us.
    denied: Vec<Probe>,
    /// It shows whose rules are in force.
    denied_by_us: Vec<Probe>,
}

impl Shop {
    fn new(fixture: Fixture, iptables: Iptables) -> Self {
        let web = fixture.pod(1);
        let client = fixture.outside(1);
        iptables.commit("filter", &NPM_RULES);
        let policy = for_all(ingress("only-80", "", json!([{"ports": in_every_protocol(80)}])));
        Self {
            spec: AgentSpec::new(fixture.netns(), FAIRLEAD)
                .flag("--resync", "200ms")
                .flag("--npm-grace", "1h"),
            objects: [local("web", &web), policy],
            allowed: udp(&client, &web, 80),
            // NPM knows only IPv4.
            denied: udp(&client, &web, 81)[..1].to_vec(),
            denied_by_us: udp(&client, &web, 82),
            client,
            iptables,
            fixture,
        }
    }

    #[track_caller]
    fn wait_standing_by(&self, agent: &Agent) {
        wait_standing_by(agent, true);
        wait_until("our table to go", TIMEOUT, || {
            ruleset::text(self.fixture.netns()).is_empty()
        });
        assert_answered(&self.denied_by_us);
    }

    #[track_caller]
    fn wait_enforcing(&self, agent: &Agent) {
        wait_standing_by(agent, false);
        wait_for_all(&self.denied_by_us, Outcome::Dropped);
    }

    #[track_caller]
    fn writes_nothing(&self, what: &str, work: impl FnOnce()) {
        let writes = writes_during(self.fixture.netns(), || {
            work();
            holds_for(what, QUIET_PERIOD, || {
                ruleset::text(self.fixture.netns()).is_empty()
            });
        });
        assert_eq!(writes, [""; 0], "{what}");
    }

    fn wait_saved(&self) {
        let state = self.spec.state_dir();
        wait_until("the plan to be saved", TIMEOUT, || {
            !state.join("policy.behind").exists()
        });
    }
}

#[test]
fn the_node_passes_from_npm_to_us_and_back_with_no_packet_leaked_or_lost() {
    let fixture = require!(Fixture::routed());
    let iptables = require!(Iptables::new(fixture.netns(), "nft"));
    let api = require!(ApiServer::start(fixture.netns()));
    let mut shop = Shop::new(fixture, iptables);
    shop.spec = shop.spec.clone().kubeconfig(api.kubeconfig());
    let cns = with(
        with(running_npm(DAY_SECONDS), "metadata/name", "cns"),
        "metadata/labels/k8s-app",
        "azure-cns",
    );
    let impostors = [
        with(running_npm(DAY_SECONDS), "metadata/namespace", "default"),
        with(
            with(running_npm(DAY_SECONDS), "metadata/name", "guest"),
            "spec/hostNetwork",
            false,
        ),
    ];
    for object in [&shop.objects[..], &impostors, &[cns, running_npm(DAY_SECONDS)]].concat() {
        api.apply(&object);
    }

    shop.writes_nothing("a first start", || {
        let agent = shop.spec.start();
        shop.wait_standing_by(&agent);
        agent.wait_for_log(&["standing by", "Azure NPM"]);
        assert_eq!(agent.metric(r#"fairlead_policy_mode{mode="enforce"}"#), Some(1.0));
        wait_until("status to say so", TIMEOUT, || {
            let mut status = shop.fixture.netns().command(FAIRLEAD);
            let output = status
                .arg("status")
                .arg("--state-dir")
                .arg(shop.spec.state_dir())
                .output()
                .unwrap();
            let text = String::from_utf8(output.stdout).unwrap();
            output.status.success()
                && text.contains("policy: standing by")
                && text.contains("left to Azure NPM")
        });
        shop.wait_saved();
    });
    let offline = shop
        .spec
        .clone()
        .kubeconfig(shop.fixture.netns().dir().join("missing"))
        .start();
    shop.writes_nothing("saved state alone", || {
        _ = offline.wait_for_log(&["cannot read the source"])
    });
    assert_eq!(offline.metric("fairlead_nft_commits_total"), Some(0.0));
    drop(offline);

    let agent = shop.spec.start();
    shop.writes_nothing("a restart, then NPM's rolling update", || {
        wait_standing_by(&agent, true);
        api.delete(&running_npm(0));
        agent.wait_for_log(&["standing by", "has stopped"]);
        api.apply(&running_npm(58));
        wait_standing_by(&agent, true);
    });
    assert_eq!(agent.metric("fairlead_nft_commits_total"), Some(0.0));

    let stats = probe_during(&shop.allowed, &shop.denied, || {
        api.delete(&running_npm(0));
        wait_until("NPM to be missed", TIMEOUT, || {
            agent.get("/readyz").body.contains("has stopped")
        });
        api.apply(&local("new", &shop.fixture.pod(2)));
        agent.wait_for_log(&["taking over", "a pod needs new rules"]);
        wait_until("NPM's rules to go", TIMEOUT, || {
            agent.metric("fairlead_npm_clean") == Some(1.0)
        });

        // It returns, and has yet to write its rules.
        api.apply(&running_npm(DAY_SECONDS));
        shop.iptables.commit("filter", &NPM_RULES[..2]);
        holds_for("our rules stay", QUIET_PERIOD, || {
            agent.get("/readyz").body.contains("policy: ready")
        });
        shop.iptables.commit("filter", &NPM_RULES[2..]);
        wait_until("our table to go", TIMEOUT, || {
            ruleset::text(shop.fixture.netns()).is_empty()
        });
    });
    println!("{stats}");
    stats.assert_clean();
    shop.wait_standing_by(&agent);
}

#[test]
fn standing_by_is_ready_only_once_the_kernel_would_accept_the_table() {
    let fixture = require!(Fixture::routed());
    let iptables = require!(Iptables::new(fixture.netns(), "nft"));
    let mut shop = Shop::new(fixture, iptables);
    // The kernel allows 1,024 chains on one hook.
    ruleset::nft(shop.fixture.netns(), "add table ip crowd");
    for step in 0..8 {
        let chain =
            |n| format!("add chain ip crowd c{step}_{n} {{ type filter hook postrouting priority 0; }}\n");
        ruleset::nft(shop.fixture.netns(), &(0..127).map(chain).collect::<String>());
    }
    shop.fixture.netns().run(
        "for n in $(seq 8); do nft add chain ip crowd last$n '{ type filter hook postrouting priority 0; }' || break; done",
    );
    shop.fixture
        .stage([&shop.objects[..], &[running_npm(DAY_SECONDS)]].concat());
    shop.fixture.write();

    let agent = shop.spec.clone().manifests(shop.fixture.manifest()).start();
    wait_until("/readyz to give the kernel's refusal", TIMEOUT, || {
        let response = agent.get("/readyz");
        assert_eq!(response.status, 503, "{}", response.body);
        response
            .body
            .contains("could not take over from Azure NPM: cannot add the nftables chain")
    });
    ruleset::nft(shop.fixture.netns(), "delete table ip crowd");
    shop.wait_standing_by(&agent);
    assert!(!shop.fixture.netns().run("nft list tables").contains("fairlead"));
}

#[test]
fn an_npm_that_does_not_enforce_is_not_relied_on() {
    for backend in Iptables::BACKENDS {
        let fixture = require!(Fixture::routed());
        let iptables = require!(Iptables::new(fixture.netns(), backend));
        let mut shop = Shop::new(fixture, iptables);
        let spec = shop.spec.clone().manifests(shop.fixture.manifest());
        shop.fixture.stage(shop.objects.clone());
        let declare = |shop: &mut Shop, npm| {
            shop.fixture.stage([npm]);
            shop.fixture.write();
        };
        declare(
            &mut shop,
            with(running_npm(0), "status", json!({"phase": "Pending"})),
        );
        let agent = spec.clone().flag("--npm-grace", "1s").start();
        shop.wait_enforcing(&agent);

        declare(&mut shop, running_npm(DAY_SECONDS));
        shop.wait_standing_by(&agent);
        declare(&mut shop, crashed_npm());
        shop.wait_enforcing(&agent);
        agent.wait_for_log(&["taking over", "has not come back"]);
        declare(&mut shop, running_npm(DAY_SECONDS));
        shop.wait_standing_by(&agent);
        shop.wait_saved();
        drop(agent);

        let agent = spec.clone().flag("--beside-npm", "enforce").start();
        shop.wait_enforcing(&agent);
        drop(agent);

        // After a reboot, the API server still shows the pod as running.
        let agent = spec.start();
        shop.wait_standing_by(&agent);
        shop.iptables
            .commit("filter", &[&NPM_RULES[1].replacen("-A", "-D", 1)]);
        shop.wait_enforcing(&agent);
        assert_dropped(&shop.denied);
        assert_answered(&shop.allowed);
    }
}

#[test]
fn a_reboot_ends_the_stand_by_without_the_api_server() {
    let fixture = require!(Fixture::routed());
    let iptables = require!(Iptables::new(fixture.netns(), "nft"));
    let mut shop = Shop::new(fixture, iptables);
    shop.fixture
        .stage([&shop.objects[..], &[running_npm(DAY_SECONDS)]].concat());
    shop.fixture.write();
    let agent = shop.spec.clone().manifests(shop.fixture.manifest()).start();
    shop.wait_standing_by(&agent);
    shop.wait_saved();
    drop(agent);

    shop.iptables
        .commit("filter", &[&NPM_RULES[1].replacen("-A", "-D", 1)]);
    let file = shop.spec.state_dir().join("policy.json");
    let saved = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    fs::write(
        &file,
        with(saved, "state/bound/bootId", "an earlier boot").to_string(),
    )
    .unwrap();
    let _agent = shop
        .spec
        .clone()
        .kubeconfig(shop.fixture.netns().dir().join("missing"))
        .start();
    wait_for_all(&shop.denied, Outcome::Dropped);
    assert_answered(&shop.allowed);
}

#[test]
fn the_plugin_exempts_every_pod_only_while_we_stand_by() {
    let fixture = require!(Fixture::routed());
    let iptables = require!(Iptables::new(fixture.netns(), "nft"));
    let mut shop = Shop::new(fixture, iptables);
    let dir = shop.fixture.netns().dir().join("cni");
    let real = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp"}]});
    fs::create_dir(&dir)
        .and_then(|()| fs::write(dir.join("ptp"), ""))
        .unwrap();
    fs::write(dir.join("10-real.conflist"), real.to_string()).unwrap();
    let exempt = || {
        let ours = fs::read(dir.join("00-policy.fairlead.conflist")).unwrap();
        serde_json::from_slice::<Value>(&ours).unwrap()["plugins"][1]["exemptNamespaces"].take()
    };
    let newcomer = shop.fixture.pod(2);
    let pod = with(
        with(local("new", &newcomer), "metadata/uid", "new"),
        "status",
        json!({"phase": "Pending"}),
    );
    shop.fixture
        .stage([&shop.objects[..], &[pod.clone(), running_npm(DAY_SECONDS)]].concat());
    shop.fixture.write();
    let spec = shop
        .spec
        .clone()
        .manifests(shop.fixture.manifest())
        .switch("--install-cni");
    let agent = spec
        .flag("--cni-bin-dir", &dir)
        .flag("--cni-conf-dir", &dir)
        .start();
    shop.wait_standing_by(&agent);
    assert_eq!(exempt(), json!(["*"]));

    // A pod that starts during NPM's grace is protected by the time that its ADD returns.
    shop.fixture.unstage(&running_npm(0));
    shop.fixture.write();
    agent.wait_for_log(&["standing by", "has stopped"]);
    assert_answered(&udp(&shop.client, &newcomer, 82));
    super::first_packet::cni_add(&shop.spec, &agent, &pod, &newcomer);
    assert_dropped(&udp(&shop.client, &newcomer, 82));
    wait_until("the exemption to end", TIMEOUT, || {
        exempt() == json!(["kube-system"])
    });
}
