//! `status --cluster` and `flows`, through the port forwarding of two real kubelets.

use std::process::Command;

use fairlead_testkit::{Process, TIMEOUT, wait_for, wait_until};
use serde_json::{Value, json};

use super::{FAIRLEAD, Fixture, items};

fn fairlead(fixture: &Fixture, arguments: &str) -> Command {
    let mut command = fixture.node.netns().command(FAIRLEAD);
    command.args(arguments.split_whitespace());
    command.env("KUBECONFIG", fixture.node.api().kubeconfig());
    command
}

/// Returns the exit code, and all that was printed.
fn text(fixture: &Fixture, arguments: &str) -> (i32, String) {
    let output = fairlead(fixture, arguments).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("$ fairlead {arguments}\n{printed}");
    (output.status.code().unwrap(), printed)
}

pub fn json(fixture: &Fixture, arguments: &str) -> (i32, Value) {
    let output = fairlead(fixture, arguments)
        .args(["-o", "json"])
        .output()
        .unwrap();
    let result = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), result)
}

pub fn both_nodes_are_healthy(fixture: &Fixture) {
    wait_until("both nodes to be healthy", TIMEOUT, || {
        let (code, shown) = text(fixture, "status --cluster");
        code == 0 && shown.starts_with("2 of 2 nodes healthy\n")
    });
}

pub fn a_user_without_the_right_is_told_which(fixture: &Fixture) {
    let api = fixture.node.api();
    let list = json!({"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]});
    let forward = json!({"apiGroups": [""], "resources": ["pods/portforward"], "verbs": ["get", "create"]});
    let viewer = api.kubeconfig_for("viewer", json!([list]));
    let operator = api.kubeconfig_for("operator", json!([list, forward]));
    wait_until("the documented rights to be enough", TIMEOUT, || {
        text(fixture, &format!("flows --kubeconfig {}", operator.display())).0 == 0
    });
    for command in ["status --cluster", "flows", "flows --follow"] {
        let (code, shown) = text(fixture, &format!("{command} --kubeconfig {}", viewer.display()));
        let advice =
            "n1, n2: forbidden: you need get and create on pods/portforward in the namespace kube-system";
        assert!(code == 2 && shown.contains(advice), "{code} {shown}");
    }
}

pub fn both_ends_are_merged(fixture: &Fixture) {
    let (code, record) = json(fixture, "flows -n shop");
    // An attempt from before kube-proxy knew the Service is recorded too, with the cluster IP.
    let is_pool = |flow: &&Value| flow["port"] == "5432/tcp" && flow["to"]["address"].is_null();
    let pool = Vec::from_iter(items(&record["flows"]).iter().filter(is_pool));
    assert_eq!((code, pool.len()), (0, 1), "{record:#}");
    assert_eq!(
        [
            &pool[0]["from"]["workload"],
            &pool[0]["to"]["workload"],
            &pool[0]["seenAt"]
        ],
        ["shop/api", "shop/db", "both"]
    );
    let in_pod = fixture.exec("flows -o json");
    assert_eq!(in_pod.matches("\"os\"").count(), 1, "{in_pod}");
}

pub fn follow_denials(fixture: &Fixture) -> Process {
    let follower = Process::spawn(
        "follow",
        &mut fairlead(fixture, "flows --denied --follow -o json"),
    );
    wait_until("both nodes to be followed", TIMEOUT, || {
        follower.output().contains("Following 2 of 2")
    });
    follower
}

/// `deny_on_n2` sends one datagram to a UDP port, which policy denies on n2.
pub fn denials_are_followed_across_a_restart(
    fixture: &Fixture,
    follower: &Process,
    deny_on_n2: impl Fn(u16),
) {
    let lines = |port: &str| {
        let output = follower.output();
        let flows = output
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        Vec::from_iter(flows.filter(|flow| flow["port"] == port))
    };
    deny_on_n2(7001);
    let denial = wait_for("the denial", TIMEOUT, || lines("7001/udp").pop());
    assert_eq!([&denial["node"], &denial["verdict"]], ["n2", "denied"]);
    assert!(
        denial["deniedBy"]["policies"]
            .to_string()
            .contains("shop/allow-db"),
        "{denial}"
    );

    // The rules stay in force on a node that loses its agent.
    let restrict = |node: Value| {
        let set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet",
            "metadata": {"namespace": "kube-system", "name": "fairlead-linux"}});
        let patch = json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
            "template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}}});
        fixture.node.api().patch(&set, &patch);
    };
    restrict("n1".into());
    wait_until("n2 to be named", 2 * TIMEOUT, || {
        let (code, shown) = text(fixture, "flows -n shop");
        code == 1 && shown.contains("n2: no agent is on the node") && shown.contains("shop/api")
    });
    let (code, shown) = text(fixture, "status --cluster");
    assert!(
        code == 1 && shown.contains("n2: no agent is on the node"),
        "{shown}"
    );
    assert!(text(fixture, "suggest -n shop").1.contains("no answer from n2"));
    wait_until("the follower to name n2", TIMEOUT, || {
        follower.output().contains("no answer from n2")
    });

    restrict(Value::Null);
    wait_until("a denial from the new agent", 3 * TIMEOUT, || {
        deny_on_n2(7002);
        !lines("7002/udp").is_empty()
    });
    println!("{}", follower.output());
    assert_eq!(lines("7001/udp"), [denial]);
}
