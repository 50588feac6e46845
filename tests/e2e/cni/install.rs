//! What `--install-cni` puts on the node, and what `uninstall` takes away.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fairlead_testkit::pods::{Outcome, Topology};
use fairlead_testkit::{
    AgentSpec, MissingPrerequisite, TIMEOUT, holds_for, require, upstream_data, wait_until, write_then_rename,
};
use serde_json::{Value, json};

use super::fixture::{Call, EXEMPT, Fixture, metric, serving, wait_metric};
use crate::linux::fixture::wait_for_all;

const OURS: &str = "00-policy.fairlead.conflist";
const REAL: &str = "10-real.conflist";

struct Install {
    fixture: Fixture,
    spec: AgentSpec,
    binary: PathBuf,
    conf: PathBuf,
}

impl Install {
    fn new() -> Result<Self, MissingPrerequisite> {
        let fixture = Fixture::new(Topology::Routed)?;
        let bin = fixture.dir().join("bin");
        let conf = fixture.dir().join("net.d");
        for dir in [&bin, &conf] {
            fs::create_dir(dir).unwrap();
        }
        let spec = (fixture
            .spec
            .clone()
            .manifests(fixture.write_manifests(&[("web-0", "web")]))
            .switch("--install-cni"))
        .flag("--cni-bin-dir", &bin)
        .flag("--cni-conf-dir", &conf)
        .flag("--cni-exempt-namespaces", EXEMPT);
        Ok(Self {
            fixture,
            spec,
            binary: bin.join("fairlead"),
            conf,
        })
    }

    fn write(&self, name: &str, main: &str) -> String {
        let text = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": main}]}).to_string();
        fs::write(self.binary.with_file_name(main), "").unwrap();
        write_then_rename(self.conf.join(name), &text);
        text
    }

    fn ours(&self) -> Value {
        let text = fs::read_to_string(self.conf.join(OURS)).unwrap_or_default();
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn mirrors(&self, main: &str) -> bool {
        let plugins = &self.ours()["plugins"];
        plugins[0]["type"] == main && plugins[1]["type"] == "fairlead"
    }

    #[track_caller]
    fn wait_mirrors(&self, main: &str) {
        wait_until(&format!("our conflist to run {main}"), TIMEOUT, || {
            self.mirrors(main)
        });
    }
}

#[test]
fn what_is_installed_works_is_repaired_and_is_left_alone_by_a_restart() {
    let node = require!(Install::new());
    let real = node.write(REAL, "ptp");
    // A directory without the node's own plugin is most likely not the runtime's.
    fs::remove_file(node.binary.with_file_name("ptp")).unwrap();
    let agent = node.spec.start();
    wait_until("the directory to be doubted", TIMEOUT, || {
        agent.get("/readyz").body.contains("bin/ptp: --cni-bin-dir")
    });
    assert!(!agent.is_ready() && !node.conf.join(OURS).exists());
    node.write(REAL, "ptp");
    agent.wait_ready();
    let mut call = Call::new(&node.fixture.spec.cni_socket(), "c1", "web-0");
    let entry = node.ours()["plugins"][1].take();
    assert_eq!(entry["exemptNamespaces"], json!([EXEMPT]));
    assert_eq!(entry["stateDir"], json!(node.spec.state_dir()));
    call.config["socket"] = entry["socket"].clone();
    assert!(call.run_on(&node.binary, "ADD", &call.config.to_string()).success);

    fs::remove_file(node.conf.join(OURS)).unwrap();
    node.wait_mirrors("ptp");
    node.write(OURS, "ptp");
    node.wait_mirrors("ptp");
    write_then_rename(&node.binary, "an older version");
    wait_metric(&agent, r#"install_writes_total{file="binary"}"#, 2);
    assert!(call.run_on(&node.binary, "VERSION", "{}").success);

    let inodes = || [&node.binary, &node.conf.join(OURS)].map(|path| path.metadata().unwrap().ino());
    let before = inodes();
    assert!(agent.terminate().success());
    let agent = node.spec.start();
    agent.wait_ready();
    assert_eq!((inodes(), metric(&agent, "install_writes_total")), (before, 0));
    assert_eq!(fs::read_to_string(node.conf.join(REAL)).unwrap(), real);
    assert_eq!(node.conf.read_dir().unwrap().count(), 2);
}

#[test]
fn our_conflist_follows_the_real_one_from_its_arrival_to_its_removal() {
    let node = require!(Install::new());
    let agent = node.spec.start();
    let wait_reason = |words| wait_until(words, TIMEOUT, || agent.get("/readyz").body.contains(words));
    wait_reason("no network configuration");
    assert_eq!((agent.is_ready(), metric(&agent, "installed")), (false, 0));
    node.write(REAL, "ptp");
    agent.wait_ready();
    assert!(node.mirrors("ptp"));

    fs::write(node.conf.join(REAL), r#"{"cniVersion": "1.0"#).unwrap();
    wait_reason("10-real.conflist cannot be mirrored");
    assert!(node.mirrors("ptp"));
    node.write(REAL, "bridge");
    node.wait_mirrors("bridge");

    fs::write(
        node.conf.join("05-one.conf"),
        r#"{"cniVersion": "0.3.1", "name": "one", "type": "ipvlan"}"#,
    )
    .unwrap();
    node.wait_mirrors("ipvlan");
    fs::rename(node.conf.join("05-one.conf"), node.conf.join("04-one.json")).unwrap();
    wait_until("the new name", TIMEOUT, || {
        node.ours()["plugins"][1]["mirrorOf"] == "04-one.json"
    });

    for name in [REAL, "04-one.json"] {
        fs::remove_file(node.conf.join(name)).unwrap();
    }
    holds_for(
        "ours waits for the real one's return",
        Duration::from_millis(500),
        || node.mirrors("ipvlan"),
    );
    wait_until("ours to go", TIMEOUT, || {
        node.conf.read_dir().unwrap().next().is_none()
    });
}

#[test]
fn no_conflist_is_installed_before_the_rules_are_in_force() {
    let node = require!(Install::new());
    node.write(REAL, "ptp");
    let manifests = node.fixture.write_manifests(&[]);
    write_then_rename(&manifests, "kind: [");
    let agent = node.spec.start();
    wait_until("the reason", TIMEOUT, || {
        agent
            .get("/readyz")
            .body
            .contains("cni install: waiting for the rules")
    });
    assert_eq!(node.ours(), Value::Null);
    node.fixture.write_manifests(&[("web-0", "web")]);
    node.wait_mirrors("ptp");
}

#[test]
fn azures_conflists_are_mirrored_whole() {
    let published = require!(upstream_data("cns/conflist"));
    let node = require!(Install::new());
    fs::write(node.binary.with_file_name("azure-vnet"), "").unwrap();
    let _agent = node.spec.start();
    for name in [
        "swift",
        "swift-overlay",
        "swift-v4overlay",
        "swift-dualstack-overlay",
    ] {
        let text = fs::read_to_string(published.join(format!("azure-linux-{name}.conflist"))).unwrap();
        write_then_rename(node.conf.join("15-azure-swift.conflist"), &text);
        let real: Value = serde_json::from_str(&text).unwrap();
        wait_until(name, TIMEOUT, || {
            let mut ours = node.ours();
            let last = ours["plugins"].as_array_mut().and_then(Vec::pop);
            last.is_some_and(|last| last["type"] == "fairlead") && ours == real
        });
    }
}

#[test]
fn options_that_would_keep_pods_from_starting_are_refused() {
    let node = require!(Install::new());
    assert!(
        node.spec
            .clone()
            .roles("snat")
            .startup_error()
            .contains("needs the policy role")
    );
    assert!(
        node.spec
            .clone()
            .flag("--cni-exempt-namespaces", "a, b")
            .startup_error()
            .contains("lower-case")
    );
}

#[test]
fn uninstall_removes_all_of_ours_and_nothing_else_once_the_agent_is_gone() {
    let node = require!(Install::new());
    let netns = node.fixture.network.node.netns();
    netns.run("nft add table inet theirs");
    let real = node.write(REAL, "ptp");
    let agent = serving(node.spec.start());
    let (pod, call) = node.fixture.sandbox("c1", "web-0", 1);
    call.add();
    let uninstall = |spec: &AgentSpec, flags: &[&str], code: i32| {
        let mut command = netns.command(env!("CARGO_BIN_EXE_fairlead"));
        let output = command
            .args(spec.uninstall_arguments())
            .args(flags)
            .args(["-o", "json"])
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    for spec in [
        node.spec.clone(),
        node.spec
            .clone()
            .flag("--state-dir", node.fixture.dir().join("other")),
    ] {
        let refusal = uninstall(&spec, &[], 2);
        assert!(refusal["removed"] == json!([]) && refusal["error"].to_string().contains("stop it first"));
    }
    assert!(agent.terminate().success());

    let copy = node.conf.join("00-mesh.conflist");
    fs::copy(node.conf.join(OURS), &copy).unwrap();
    let stopped = uninstall(&node.spec, &[], 2);
    assert!(
        stopped["error"]
            .to_string()
            .contains("00-mesh.conflist still uses"),
        "{stopped}"
    );
    assert_eq!(stopped["removed"], json!([node.conf.join(OURS)]));
    wait_for_all(&node.fixture.intrusion(&pod), Outcome::Dropped);
    fs::remove_file(copy).unwrap();

    let notes = node.spec.state_dir().join("notes.json");
    fs::write(&notes, "{}").unwrap();
    fs::write(node.spec.state_dir().join("policy.json.damaged-1"), "").unwrap();
    assert!(
        uninstall(&node.spec, &[], 0)["left"]
            .to_string()
            .contains("--remove-plugin")
    );
    wait_for_all(&node.fixture.intrusion(&pod), Outcome::Answered);
    assert_eq!(netns.run("nft list tables").trim(), "table inet theirs");
    let files = |dir: &Path| Vec::from_iter(dir.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert_eq!(
        (files(&node.spec.state_dir()), files(&node.conf)),
        (vec![notes], vec![node.conf.join(REAL)])
    );
    assert_eq!(fs::read_to_string(node.conf.join(REAL)).unwrap(), real);
    assert!(files(node.spec.cni_socket().parent().unwrap()).is_empty());

    assert_eq!(
        uninstall(&node.spec, &["--remove-plugin"], 0)["removed"],
        json!([node.binary])
    );
    assert_eq!(
        uninstall(&node.spec, &[], 0),
        json!({"removed": [], "left": [], "error": null})
    );
}

#[test]
fn uninstall_with_stay_retries_until_clean_and_then_leaves_a_later_agent_alone() {
    let node = require!(Install::new());
    node.write(REAL, "ptp");
    let agent = serving(node.spec.start());
    let (pod, call) = node.fixture.sandbox("c1", "web-0", 1);
    call.add();
    let by_hand = node.conf.join("20-by-hand.conflist");
    fs::write(
        &by_hand,
        json!({"plugins": [{"type": "ptp"}, {"type": "fairlead"}]}).to_string(),
    )
    .unwrap();
    let temp_files = [
        node.conf.join(format!(".{OURS}.aB3xYz")),
        node.binary.with_file_name(".fairlead.aB3xYz"),
    ];
    for temp_file in &temp_files {
        fs::write(temp_file, "").unwrap();
    }

    let uninstaller = node.spec.start_uninstaller();
    let wait_for_reason = |words: &str| {
        wait_until(words, TIMEOUT, || uninstaller.get("/readyz").body.contains(words));
        assert_eq!(
            (
                uninstaller.get("/readyz").status,
                uninstaller.get("/healthz").status
            ),
            (503, 200)
        );
        wait_for_all(&node.fixture.intrusion(&pod), Outcome::Dropped);
    };
    wait_for_reason("stop it first");
    assert!(agent.terminate().success());
    wait_for_reason("20-by-hand.conflist still uses our plugin");
    fs::remove_file(by_hand).unwrap();
    uninstaller.wait_ready();
    wait_for_all(&node.fixture.intrusion(&pod), Outcome::Answered);
    assert!(!node.spec.state_dir().exists() && !temp_files.iter().any(|temp_file| temp_file.exists()));

    serving(node.spec.start()).kill();
    holds_for("a later agent's files", Duration::from_secs(3), || {
        node.mirrors("ptp")
    });
    assert!(uninstaller.terminate().success());
}

#[test]
fn uninstall_removes_the_binary_once_the_runtime_knows_no_sandbox_that_may_call_it() {
    let node = require!(Install::new());
    let netns = node.fixture.network.node.netns();
    let cache = node.fixture.dir().join("results");
    fs::create_dir(&cache)
        .and_then(|()| fs::write(&node.binary, ""))
        .unwrap();
    let started_with = |plugin: &str| {
        let config = json!({"plugins": [{"type": "ptp"}, {"type": plugin}]});
        json!({"kind": "cniCacheV1", "config": netns.run(&format!("echo '{config}' | base64 -w0")).trim()})
    };
    let arguments = node
        .spec
        .clone()
        .flag("--cni-cache-dir", &cache)
        .uninstall_arguments();
    let in_doubt = [
        started_with("fairlead"),
        started_with("multus"),
        json!({"of": "another format"}),
    ];
    for (entry, stays) in in_doubt
        .map(|entry| (entry, true))
        .into_iter()
        .chain([(started_with("portmap"), false)])
    {
        fs::write(cache.join("pods-c1-eth0"), entry.to_string()).unwrap();
        fairlead_testkit::run(netns.command(env!("CARGO_BIN_EXE_fairlead")).args(&arguments));
        assert_eq!(node.binary.exists(), stays, "with {entry}");
    }
}

#[test]
fn our_conflist_goes_even_if_the_state_directory_is_unusable() {
    let node = require!(Install::new());
    node.write(OURS, "ptp");
    fs::write(node.spec.state_dir(), "no directory").unwrap();
    let uninstaller = node.spec.start_uninstaller();
    uninstaller.wait_for_log(&["cannot uninstall yet", "cannot use"]);
    assert!(!node.conf.join(OURS).exists());
    assert_eq!(uninstaller.terminate().code(), Some(2));
}
