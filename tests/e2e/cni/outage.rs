//! Which pods start while the agent is down, and what becomes of them when it returns.

use std::{fs, thread};

use fairlead_testkit::pods::{Outcome, Topology, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{
    Call, EXEMPT, Fixture, TRY_AGAIN, http, metric, pending_pod, policy, serving, wait_metric,
};
use crate::linux::fixture::{suspend, wait_for_all};
use crate::linux::objects::with;

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

fn moved(object: Value, namespace: &str) -> Value {
    with(object, "metadata/namespace", namespace)
}

fn of_pod(call: &Call, namespace: &str, name: &str) -> Call {
    call.clone().pod(namespace, name, &format!("uid-{name}"))
}

#[test]
fn an_add_waits_for_an_agent_that_restarts() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let pods = [("web-0", "web")];
    fixture.start(&pods).kill();
    let (web, call) = fixture.sandbox("c1", "web-0", 1);
    assert_answered(&fixture.intrusion(&web));
    // The plugin shows that it is running by taking back this DEL.
    call.succeeds("DEL");
    let missed = fixture.spec.cni_socket().with_added_extension("missed");
    let _agent = thread::scope(|scope| {
        scope.spawn(|| call.with("waitSeconds", Value::Null).add());
        wait_until("the plugin to wait", TIMEOUT, || {
            missed.read_dir().unwrap().next().is_none()
        });
        fixture.start(&pods)
    });
    assert_dropped(&fixture.intrusion(&web));
}

#[test]
fn only_a_pod_that_saved_state_shows_to_need_no_rules_starts() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let unreadable = with(moved(policy(), "broken"), "spec/podSelector", "web");
    let pods = [pending_pod("web-0", "web"), pending_pod("client-0", "client")];
    let manifests = fixture.write_objects(pods.into_iter().chain([namespace("open"), unreadable]));
    let agent = serving(fixture.spec.clone().manifests(manifests).start());
    let (_web, web) = fixture.sandbox("c1", "web-0", 1);
    let (_client, client) = fixture.sandbox("c2", "client-0", 2);
    let (_new, call) = fixture.sandbox("c3", "new", 3);
    for call in [&web, &client] {
        call.add();
    }
    fixture.wait_until_listed("open");
    let open = of_pod(&call, "open", "new");
    suspend(&agent);
    open.starts_without_the_agent();
    agent.signal(Signal::SIGKILL);
    agent.wait_exit();
    open.starts_without_the_agent();

    for namespace in ["shop", "broken", "unknown"] {
        let answer = of_pod(&call, namespace, "new").run("ADD");
        answer.assert_error(
            TRY_AGAIN,
            &format!("the namespace {namespace} has a policy or is new"),
        );
    }
    // The kernel still isolates the first address, and admits the second.
    for earlier in [&web, &client] {
        let heir = of_pod(earlier, "open", "new").env("CNI_CONTAINERID", "c4");
        heir.run("ADD").assert_error(TRY_AGAIN, "rules of an earlier pod");
    }

    type Edit = fn(String) -> String;
    let edits: [(_, Edit, _); 4] = [
        (
            "namespaces.json",
            |_| "{".into(),
            "namespaces.json cannot be read",
        ),
        (
            "namespaces.json",
            |text| text.replace(r#""version":1"#, r#""version":2"#),
            "newer version",
        ),
        ("policy.json", |_| "{".into(), "policy.json cannot be read"),
        // After a rollback, version 0.1 saves its plan without this key, and lets the list go stale.
        (
            "policy.json",
            |text| text.replace(r#""listsNamespaces":true,"#, ""),
            "out of date",
        ),
    ];
    for (name, edit, words) in edits {
        let file = fixture.spec.state_dir().join(name);
        let whole = fs::read_to_string(&file).unwrap();
        fs::write(&file, edit(whole.clone())).unwrap();
        open.run("ADD").assert_error(TRY_AGAIN, words);
        fs::write(&file, whole).unwrap();
    }

    // Nothing beside the socket outlasts a reboot.
    fs::remove_dir_all(fixture.spec.cni_socket().parent().unwrap()).unwrap();
    open.starts_without_the_agent();
}

#[test]
fn a_namespace_is_off_the_list_once_its_first_policy_or_the_mode_is_in_force() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let pod = moved(pending_pod("web-0", "web"), "open");
    let spec = fixture
        .spec
        .clone()
        .manifests(fixture.write_objects([pod.clone()]));
    let agent = serving(spec.start());
    let (web, call) = fixture.sandbox("c1", "web-0", 1);
    of_pod(&call, "open", "web-0").add();
    let next = of_pod(&fixture.sandbox("c2", "web-1", 2).1, "open", "web-1");
    fixture.wait_until_listed("open");
    assert_answered(&fixture.intrusion(&web));

    fixture.write_objects([pod, moved(policy(), "open")]);
    wait_for_all(&fixture.intrusion(&web), Outcome::Dropped);
    agent.kill();
    next.run("ADD").assert_error(TRY_AGAIN, "has a policy");

    let agent = serving(spec.clone().flag("--mode", "audit").start());
    let list = fixture.spec.state_dir().join("namespaces.json");
    let enforces_none = || {
        fs::read_to_string(&list)
            .unwrap()
            .contains(r#""enforcesNone":true"#)
    };
    wait_until("the audit to be saved", TIMEOUT, enforces_none);
    assert!(agent.terminate().success());
    next.starts_without_the_agent();
    // The flag alone ends the audit, though this agent never gets to see a policy.
    let agent = fixture.without_source().start();
    wait_until("the audit's end to be saved", TIMEOUT, || !enforces_none());
    agent.kill();
    next.run("ADD").assert_error(TRY_AGAIN, "has a policy");
}

#[test]
fn a_pod_that_started_without_the_agent_is_bound_when_it_returns() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let before = [
        namespace("open"),
        pending_pod("web-0", "web"),
        pending_pod("client-0", "client"),
    ];
    let spec = fixture
        .spec
        .clone()
        .manifests(fixture.write_objects(before.clone()));
    let agent = serving(spec.start());
    let (web, web_call) = fixture.sandbox("c1", "web-0", 1);
    let (reused, client_call) = fixture.sandbox("c2", "client-0", 2);
    for call in [&web_call, &client_call] {
        call.add();
    }
    fixture.wait_until_listed("open");
    agent.kill();

    // The plugin looks up sandboxes' links, and trusts only its own namespace's, so it must run on the node.
    let node = fixture.network.node.netns();
    let start = |namespace, name, number| {
        let (host, call) = fixture.sandbox(name, name, number);
        let call = of_pod(&call, namespace, name);
        node.enter(|| call.starts_without_the_agent());
        assert_answered(&fixture.intrusion(&host));
        (host, call)
    };
    let (open, open_call) = start("open", "open-0", 3);
    let (exempt, _) = start(EXEMPT, "exempt-0", 4);
    let (deleted, deleted_call) = start("open", "open-1", 5);
    node.enter(|| deleted_call.succeeds("DEL"));
    let (gone, _) = start("open", "open-2", 6);
    fixture.network.unplug(&gone);
    // This one takes the client's address, and its Pod never shows up.
    let heir = of_pod(&client_call, EXEMPT, "heir").env("CNI_CONTAINERID", "heir");
    node.enter(|| heir.starts_without_the_agent());
    assert_answered(&http(&reused, &web));
    // A call from another network namespace leaves the others' files alone, and the agent removes its own.
    let (_elsewhere, elsewhere) = fixture.sandbox("elsewhere", "elsewhere", 7);
    of_pod(&elsewhere, EXEMPT, "elsewhere").starts_without_the_agent();
    let missed = fixture.spec.cni_socket().with_added_extension("missed-adds");
    let foreign_file = missed.join("elsewhere@eth0.json");
    assert!(foreign_file.exists() && missed.join("open-0@eth0.json").exists());

    // Meanwhile both namespaces have got a policy, and no status shows an address.
    let in_open = ["open-0", "open-1", "open-2"].map(|name| pending_pod(name, "web"));
    let in_open = in_open
        .into_iter()
        .chain([policy()])
        .map(|object| moved(object, "open"));
    let in_exempt = [pending_pod("exempt-0", "web"), policy()].map(|object| moved(object, EXEMPT));
    fixture.write_objects(before.into_iter().chain(in_open).chain(in_exempt));
    let agent = serving(spec.start());
    wait_metric(&agent, "bindings", 3);
    for host in [&open, &exempt] {
        wait_for_all(&fixture.intrusion(host), Outcome::Dropped);
    }
    assert_dropped(&http(&reused, &web));
    assert_answered(&fixture.intrusion(&deleted));
    wait_until("the foreign file to go", TIMEOUT, || !foreign_file.exists());

    open_call.succeeds("DEL");
    assert_eq!(metric(&agent, "bindings"), 2);
}
