//! `fairlead flows` against 500 stand-in agents, behind a stand-in for the API server and its port forwarding.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fairlead_testkit::port_forward::{self, Call, response};
use fairlead_testkit::{Netns, Process, TIMEOUT, write_then_rename};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::Figures;
use crate::report::{Figure, Target};
use crate::{Context, usage};

/// Each workload has this many pods, on as many nodes. So every flow is in twice as many records.
const REPLICAS: usize = 10;
const CONNECTIONS_PER_POD: usize = 7;
/// The round trips of opening a stream, from a workstation to a node.
const LATENCY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
struct Size {
    nodes: usize,
    flows_per_node: usize,
}

pub fn measure(context: &Context<'_>) -> Figures {
    let (nodes, flows_per_node) = context.size((500, 1000), (20, 50));
    let size = Size {
        nodes,
        flows_per_node,
    };
    let netns = Netns::new("workstation")?;
    let listener = netns
        .enter(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
        .expect("listen");
    let server = format!("http://{}", listener.local_addr().expect("a bound address"));
    let answers = Arc::new(Vec::from_iter((0..nodes).map(|node| size.answer(node))));
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let answers = answers.clone();
            // An error means that the client has gone.
            thread::spawn(move || _ = serve(&connection, &answers));
        }
    });
    let kubeconfig = netns.dir().join("kubeconfig");
    write_then_rename(&kubeconfig, crate::generator::kubeconfig_of(&server));

    let mut command = netns.command(&context.options.fairlead);
    command
        .args(["flows", "-o", "json", "--node-timeout", "5m", "--kubeconfig"])
        .arg(kubeconfig);
    let start = Instant::now();
    let mut process = Process::spawn("flows", &mut command);
    let mut peak = 0.0;
    while process.exit_status().is_none() {
        peak = usage::peak_resident(process.pid()).unwrap_or(peak);
        assert!(start.elapsed() < 5 * TIMEOUT, "flows does not end");
        sleep(Duration::from_millis(10));
    }
    let seconds = start.elapsed().as_secs_f64();

    assert!(process.wait(TIMEOUT).success(), "not every node answered");
    let record: Value = serde_json::from_str(&process.output()).expect("a record, and no warning");
    let flows = record["flows"].as_array().expect("a list of flows");
    assert_eq!(flows.len(), size.groups() * flows_per_node);
    let is_merged =
        |flow: &Value| flow["seenAt"] == "both" && flow["count"] == REPLICAS * CONNECTIONS_PER_POD;
    assert!(flows.iter().all(is_merged), "both ends of a flow must count once");
    let name = format!("flows, {nodes} agents of {flows_per_node} entries");
    Ok(vec![
        Figure::new(format!("{name}: time"), seconds, "s").target(Target::AtMost(10.0)),
        Figure::new(format!("{name}: memory"), peak, "MiB"),
    ])
}

impl Size {
    /// The nodes of a group run the same workloads, half of them as clients and half as servers.
    fn groups(self) -> usize {
        self.nodes / (2 * REPLICAS)
    }

    /// Returns one agent's HTTP response.
    fn answer(self, node: usize) -> Vec<u8> {
        let end = |workload: usize| {
            let team = workload % 100;
            format!(
                r#"{{"workload":"team-{team}/service-{workload}","kind":"Deployment","labels":{{"app.kubernetes.io/instance":"service-{workload}","app.kubernetes.io/managed-by":"Helm","app.kubernetes.io/name":"service-{workload}","team":"team-{team}"}}}}"#
            )
        };
        let seen_at = ["source", "destination"][node / self.groups() % 2];
        let times = r#""firstSeen":"2026-01-01T00:00:00Z","lastSeen":"2026-01-08T00:00:00Z""#;
        let flows = Vec::from_iter((0..self.flows_per_node).map(|index| {
            let flow = index * self.groups() + node % self.groups();
            format!(
                r#"{{"from":{},"to":{},"port":"8080/tcp","verdict":"allowed","count":{CONNECTIONS_PER_POD},{times},"seenAt":"{seen_at}"}}"#,
                end(flow / 10),
                end(flow / 10 + flow % 10 + 1),
            )
        }));
        let period = json!({"from": "2026-01-01T00:00:00Z", "until": "2026-01-08T00:00:00Z"});
        let recorded = Value::from_iter((0..100).map(|team| {
            (
                format!("team-{team}"),
                json!({"periods": [period], "ongoing": true}),
            )
        }));
        let text = format!(
            r#"{{"node":"n{node}","os":"linux","time":"2026-01-08T00:00:00Z","recorded":{recorded},"flows":[{}]}}"#,
            flows.join(",")
        );
        let mut body = GzEncoder::new(Vec::new(), Compression::fast());
        let body = body.write_all(text.as_bytes()).and_then(|()| body.finish());
        response("Content-Encoding: gzip\r\n", &body.expect("compress in memory"))
    }
}

/// Answers one request: for the nodes, for their agents' pods, or for a stream to one.
fn serve(mut connection: &TcpStream, answers: &[Vec<u8>]) -> io::Result<()> {
    connection.set_nodelay(true)?;
    let mut start = [0; 256];
    let length = connection.peek(&mut start)?;
    let start = String::from_utf8_lossy(&start[..length]);
    if start.contains("/portforward") {
        sleep(LATENCY);
        port_forward::serve(connection, |call: &Call<'_>| {
            Ok(answers[call.pod.parse::<usize>().map_err(io::Error::other)?].clone())
        });
        return Ok(());
    }
    for line in BufReader::new(connection).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let item = |node: usize| {
        if start.contains("/nodes") {
            return json!({"metadata": {"name": format!("n{node}")}});
        }
        let container = json!({"name": "fairlead", "args": ["agent", "--query-address=127.0.0.1:9590"]});
        json!({"metadata": {"namespace": "kube-system", "name": node.to_string()}, "status": {"phase": "Running"},
            "spec": {"nodeName": format!("n{node}"), "hostNetwork": true, "containers": [container]}})
    };
    let list = json!({"metadata": {}, "items": Vec::from_iter((0..answers.len()).map(item))});
    connection.write_all(&response("Connection: close\r\n", list.to_string().as_bytes()))
}
