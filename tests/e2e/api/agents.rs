//! `status --cluster` and `flows` through a real API server. A stand-in for the kubelet forwards the ports, to one real
//! agent and to stand-ins that answer badly.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fairlead_testkit::pods::{NODE_V4, assert_dropped};
use fairlead_testkit::port_forward::{Call, KUBELET_PORT, response, start_kubelet};
use fairlead_testkit::{Agent, Netns, Process, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::{Cluster, deny_web};
use crate::linux::fixture::FAIRLEAD;
use crate::linux::objects::with;

const PORT: u16 = 9590;

#[derive(Default)]
struct Counters {
    /// Of the real agent.
    streams: AtomicUsize,
    requests: AtomicUsize,
}

#[test]
fn every_node_answers_or_is_named_with_the_reason() {
    let cluster = require!(Cluster::start());
    cluster.api.apply(&deny_web());
    let agent = a_taken_port_does_not_hold_up_the_agent(&cluster);
    only_the_node_itself_can_read_the_port(&cluster, &agent);

    let counters = Arc::new(Counters::default());
    let netns = cluster.fixture.netns().clone();
    let counted = counters.clone();
    start_kubelet(cluster.fixture.netns(), &cluster.api, move |call| {
        answer(&netns, call, &counted)
    });
    for namespace in ["network", "tenant"] {
        cluster.api.create_namespace(namespace, &[]);
    }
    let (code, shown) = run(&cluster, "flows");
    assert!(code == 2 && shown.contains("has no agent"), "{shown}");
    add_node(&cluster, "n1", "linux");
    cluster.api.apply(&agent_pod("network", "real", "n1"));
    assert_dropped(&cluster.probes);
    wait_until("the denial, and a healthy cluster", TIMEOUT, || {
        let (code, shown) = run(&cluster, "flows --denied -n default --since 1h");
        code == 0 && shown.contains("default/deny-web") && run(&cluster, "status --cluster").0 == 0
    });
    a_beginners_mistakes_get_advice(&cluster);

    the_page_has_the_live_flows_and_the_clusters_policies(&cluster);
    a_windows_node_is_named_and_is_no_failure(&cluster);
    a_tenants_pod_never_answers(&cluster);
    a_node_that_joins_is_followed_whatever_its_clock_shows(&cluster, &counters);
    each_silent_node_has_its_reason(&cluster);
}

fn a_beginners_mistakes_get_advice(cluster: &Cluster) {
    let (_, unlabelled) = run(cluster, "flows -n tenant");
    assert!(
        unlabelled.contains("No node has recorded")
            && unlabelled.contains("kubectl label namespace tenant fairlead/record=true")
            && !unlabelled.contains("has no namespace"),
        "{unlabelled}"
    );
    assert!(!unlabelled.contains("without -n"), "{unlabelled}");
    assert!(run(cluster, "flows -n tenant --denied").1.contains("without -n"));
    let (_, misspelt) = run(cluster, "flows -n tennant");
    assert!(
        misspelt.contains("the cluster has no namespace tennant") && !misspelt.contains("kubectl label"),
        "{misspelt}"
    );
    for (arguments, advice) in [
        ("flows --context tset", "there is no context tset"),
        (
            "flows --kubeconfig /nonexistent",
            "cannot read /nonexistent: No such file",
        ),
        ("status --state-dir /nonexistent", "pass --cluster"),
    ] {
        let (_, shown) = run(cluster, arguments);
        assert!(shown.contains(advice), "{arguments}: {shown}");
    }
}

fn a_taken_port_does_not_hold_up_the_agent(cluster: &Cluster) -> Agent {
    let netns = cluster.fixture.netns();
    let error = cluster
        .agent()
        .flag("--query-address", "0.0.0.0:9590")
        .startup_error();
    assert!(error.contains("must be a loopback address"), "{error}");

    let other = netns
        .enter(|| TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)))
        .unwrap();
    let agent = cluster.agent().flag("--query-address", "127.0.0.1:9590").start();
    agent.wait_ready();
    agent.wait_for_log(&["cannot listen", "9590"]);
    drop(other);
    agent.wait_for_log(&["serving queries"]);
    agent
}

fn only_the_node_itself_can_read_the_port(cluster: &Cluster, agent: &Agent) {
    let node = cluster.fixture.netns();
    let status = |from: &Netns, port: u16, path: &str, options: &str| {
        from.run(&format!(
            "curl -s -m 30 -o /dev/null -w '%{{http_code}}' --noproxy '*' {options} 'http://127.0.0.1:{port}{path}' || true"
        ))
    };
    assert_eq!(status(node, PORT, "/v1/flows", ""), "200");
    assert_eq!(status(node, PORT, "/v1/flows?since=soon", ""), "400");
    assert_eq!(
        status(node, PORT, "/v1/flows", "-H 'Host: rebound.example'"),
        "403"
    );
    assert_eq!(agent.get("/v1/flows").status, 404);

    // As kube-proxy leaves a node, with a neighbour that routes loopback addresses to it.
    let neighbour = Netns::new("neighbour").unwrap();
    node.link(
        ("side", "203.0.113.249/30"),
        &neighbour,
        ("eth0", "203.0.113.250/30"),
    );
    node.run("echo 1 >/proc/sys/net/ipv4/conf/side/route_localnet");
    neighbour.run(
        "echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet; ip address flush dev lo
         ip route add 127.0.0.1 via 203.0.113.249",
    );
    assert_eq!(status(&neighbour, agent.listen().port(), "/healthz", ""), "200");
    assert_eq!(status(&neighbour, PORT, "/v1/flows", ""), "000");
}

fn the_page_has_the_live_flows_and_the_clusters_policies(cluster: &Cluster) {
    let page = || {
        let output = cluster.fairlead(&["flows", "-o", "html"], &[]);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let unrecorded = "the namespace default is not recorded";
    let before = page();
    for words in [unrecorded, "By default/deny-web (ingress)", r#""attempts":true"#] {
        assert!(before.contains(words), "{words}");
    }
    let metadata = json!({"name": "default", "labels": {"fairlead/record": "true"}});
    cluster
        .api
        .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    wait_until("the page to count the namespace as recorded", TIMEOUT, || {
        let page = page();
        !page.contains(unrecorded) && page.contains("covers less than a day of default")
    });
    let record: Value =
        serde_json::from_slice(&cluster.fairlead(&["flows", "-o", "json"], &[]).stdout).unwrap();
    assert!(record["nodes"][0]["created"].is_string(), "{record}");
}

fn a_windows_node_is_named_and_is_no_failure(cluster: &Cluster) {
    add_node(cluster, "w1", "windows");
    let (code, shown) = run(cluster, "flows");
    assert!(
        code == 0 && shown.contains("w1: Windows nodes record nothing"),
        "{shown}"
    );
}

fn a_tenants_pod_never_answers(cluster: &Cluster) {
    add_node(cluster, "bare", "linux");
    let is_ignored = |arguments| {
        let (code, shown) = run(cluster, arguments);
        assert!(
            code == 1 && shown.contains("bare: no agent is on the node"),
            "{shown}"
        );
    };
    let copy = with(agent_pod("tenant", "bare", "bare"), "spec/hostNetwork", false);
    cluster.api.apply(&copy);
    is_ignored("flows");
    cluster.api.delete(&copy);

    let copy = cluster.api.apply(&agent_pod("tenant", "bare", "bare"));
    let (code, shown) = run(cluster, "flows");
    assert!(
        code == 2 && shown.contains("network, tenant all have agents"),
        "{shown}"
    );
    is_ignored("flows --agent-namespace network");
    assert!(
        run(cluster, "flows --agent-namespace tenant")
            .1
            .contains("shop/bare")
    );
    cluster.api.delete(&copy);
}

fn a_node_that_joins_is_followed_whatever_its_clock_shows(cluster: &Cluster, counters: &Counters) {
    let count = |counter: &AtomicUsize| counter.load(Ordering::Relaxed);
    let streams = count(&counters.streams);
    let mut command = cluster.fixture.netns().command(FAIRLEAD);
    command.args(["flows", "--denied", "--follow", "--kubeconfig"]);
    let follower = Process::spawn("follow", command.arg(cluster.api.kubeconfig()));
    let wait_for_line = |words: &str| wait_until(words, TIMEOUT, || follower.output().contains(words));
    wait_for_line("Following 1 of 2 Linux nodes");
    wait_for_line("no answer from bare: no agent");

    add_node(cluster, "late", "linux");
    cluster.api.apply(&agent_pod("network", "late", "late"));
    wait_for_line("shop/late -> 192.0.2.9  443/tcp  x3  on late  by shop/deny (egress)");
    let requests = count(&counters.requests);
    wait_until("two more polls", TIMEOUT, || {
        count(&counters.requests) >= requests + 2
    });
    assert_eq!(follower.output().matches("shop/late").count(), 1);
    assert_eq!(count(&counters.streams), streams + 1);
}

fn each_silent_node_has_its_reason(cluster: &Cluster) {
    let waiting = json!([{"name": "fairlead", "image": "none", "imageID": "", "ready": false, "restartCount": 9,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]);
    let reasons = [
        ("closed", "nothing listens on the query port 9590"),
        ("crashing", "not running (CrashLoopBackOff)"),
        ("foreign", "another program may have it"),
        ("liar", "it answered for the node n1"),
        ("old", "too old"),
    ];
    for (node, _) in reasons {
        add_node(cluster, node, "linux");
        let mut pod = agent_pod("network", node, node);
        match node {
            "crashing" => pod["status"]["containerStatuses"] = waiting.clone(),
            "old" => pod["spec"]["containers"][0]["args"] = json!(["agent"]),
            _ => {}
        }
        cluster.api.apply(&pod);
    }
    for command in ["flows", "status --cluster"] {
        let (code, table) = run(cluster, command);
        let arguments = Vec::from_iter(command.split(' ').chain(["-o", "json"]));
        let json: Value = serde_json::from_slice(&cluster.fairlead(&arguments, &[]).stdout).unwrap();
        let error = |name| {
            &json["nodes"]
                .as_array()
                .unwrap()
                .iter()
                .find(|node| node["name"] == name)
                .unwrap()["error"]
        };
        assert_eq!((code, error("n1")), (1, &Value::Null));
        for (node, reason) in reasons {
            let error = error(node).as_str().unwrap();
            assert!(
                error.contains(reason) && table.contains(&format!("{node}: {error}")),
                "{node}: {table}"
            );
        }
    }
    let warnings = String::from_utf8(cluster.fairlead(&["flows"], &[]).stderr).unwrap();
    assert!(warnings.contains("lacks the flows of 6 nodes"), "{warnings}");
    let (_, shown) = run(cluster, "diff cluster cluster --flows cluster");
    assert!(
        shown.contains("no answer from old: the agent is too old"),
        "{shown}"
    );

    add_node(cluster, "hung", "linux");
    cluster.api.apply(&agent_pod("network", "hung", "hung"));
    let (code, shown) = run(cluster, "flows --node-timeout 1s");
    let is_named = |line: &str| line.contains("hung") && line.ends_with("timed out after 1s");
    assert!(code != 0 && shown.lines().any(is_named), "{shown}");
}

/// Returns the exit code, and all that was printed.
fn run(cluster: &Cluster, arguments: &str) -> (i32, String) {
    let output = cluster.fairlead(&Vec::from_iter(arguments.split(' ')), &[]);
    let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("$ fairlead {arguments}\n{shown}");
    (output.status.code().unwrap(), shown)
}

fn add_node(cluster: &Cluster, name: &str, os: &str) {
    cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"kubernetes.io/os": os}},
        "status": {"addresses": [{"type": "InternalIP", "address": NODE_V4}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}}},
    }));
}

fn agent_pod(namespace: &str, name: &str, node: &str) -> Value {
    let container =
        json!({"name": "fairlead", "image": "none", "args": ["agent", "--query-address=127.0.0.1:9590"]});
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {"app.kubernetes.io/name": "fairlead"}},
        "spec": {"nodeName": node, "hostNetwork": true, "containers": [container]},
        "status": {"phase": "Running"},
    })
}

/// Each pod behaves as its name says.
fn answer(netns: &Netns, call: &Call<'_>, counters: &Counters) -> io::Result<Vec<u8>> {
    match call.pod {
        "real" => {
            counters
                .streams
                .fetch_add(call.is_first.into(), Ordering::Relaxed);
            counters.requests.fetch_add(1, Ordering::Relaxed);
            relay(netns, call)
        }
        "liar" => relay(netns, call),
        "closed" => Err(io::ErrorKind::ConnectionRefused.into()),
        "foreign" => Ok(response("", b"<html>")),
        "hung" => Ok(Vec::new()),
        node => {
            let time = "2001-01-01T00:00:00Z";
            let flow = json!({"from": {"workload": format!("shop/{node}"), "kind": "Pod"}, "to": {"address": "192.0.2.9"},
                "port": "443/tcp", "verdict": "denied", "count": 3, "firstSeen": time, "lastSeen": time,
                "deniedBy": {"direction": "egress", "policies": ["shop/deny"]}});
            let record = json!({"node": node, "os": "linux", "time": time, "flows": [flow]});
            Ok(response("", record.to_string().as_bytes()))
        }
    }
}

fn relay(netns: &Netns, call: &Call<'_>) -> io::Result<Vec<u8>> {
    let mut stream = netns.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, call.port)))?;
    stream.write_all(call.request.as_bytes())?;
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while reader.read_line(&mut head)? > 2 {}
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut response = head.into_bytes();
    reader.take(length.unwrap()).read_to_end(&mut response)?;
    Ok(response)
}
