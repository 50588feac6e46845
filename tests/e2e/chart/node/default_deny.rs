//! The guide to default deny, on two real nodes: label a namespace, use it, and apply what `suggest` prints.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use fairlead_testkit::kubelet::{NODE_IP, RealNode, RunningPod, is_ready, pod};
use fairlead_testkit::{Netns, TIMEOUT, repo_root, require, wait_for, wait_until};
use serde_json::{Value, json};

use super::{CHART, FAIRLEAD, Fixture, VERSION, items, workstation};

const OUTSIDE: &str = "198.51.100.53";
const API_SERVICE: &str = "198.19.0.80";
const DB_SERVICE: &str = "198.19.0.81";
const DNS_SERVICE: &str = "198.19.0.53";
/// The ports of `db`: for the pool of `api`, for the job, and for no one.
const POOLED: u16 = 5432;
const BACKUP: u16 = 9000;
const UNUSED: u16 = 22;
/// A call that is expected to fail gets this long. One that is expected to work is repeated until it does.
const ATTEMPT: Duration = Duration::from_secs(2);

/// `web` and `db` run on n2, and the rest on n1, so that every call between them crosses nodes.
struct Shop {
    web: RunningPod,
    api: RunningPod,
    db: RunningPod,
    outside: Netns,
    /// It stands in for a DNS server, in a pod that has the labels of one and listens on 5353.
    dns: UdpSocket,
    _listeners: [TcpListener; 5],
}

#[test]
fn what_suggest_prints_keeps_the_application_working_and_denies_the_rest() {
    let fixture = require!(Fixture::start());
    let worker = require!(fixture.node.add_worker());
    fixture.import(VERSION, Path::new(FAIRLEAD));
    worker.import_image(&fixture.archive(VERSION));
    fixture.helm.run(&format!("helm install fairlead {CHART}"));
    wait_until("both agents", 3 * TIMEOUT, || {
        fixture
            .pods("kube-system")
            .iter()
            .filter(|pod| is_ready(pod))
            .count()
            == 2
    });
    workstation::both_nodes_are_healthy(&fixture);
    workstation::a_user_without_the_right_is_told_which(&fixture);
    let shop = Shop::start(&fixture, &worker, require!(Netns::new("outside")));

    let pool = shop.db.enter(|| TcpListener::bind(("0.0.0.0", POOLED))).unwrap();
    let mut client = wait_for("the pooled connection", TIMEOUT, || {
        shop.api.enter(|| connect(DB_SERVICE, POOLED))
    });
    let (mut server, _) = pool.accept().unwrap();
    server.set_read_timeout(Some(TIMEOUT)).unwrap();
    // The pool stays idle while flows are recorded.
    follow_guide(&fixture, "kubectl label");
    wait_until("the record to start on both nodes", TIMEOUT, || {
        shop.use_everything();
        let ports = recorded_ports(&fixture);
        ["80/tcp", "8080/tcp", "443/tcp", "5353/udp", "5432/tcp"]
            .iter()
            .all(|port| ports.contains(&json!(port)))
    });
    let warnings = follow_guide(&fixture, "fairlead suggest");
    assert!(warnings.contains("CronJob shop/backup has not run"), "{warnings}");

    run_job(&fixture, "first");
    wait_until("the job's flow", TIMEOUT, || {
        recorded_ports(&fixture).contains(&json!("9000/tcp"))
    });
    follow_guide(&fixture, "fairlead suggest");
    let policies = fs::read_to_string(fixture.node.netns().dir().join("policies.yaml")).unwrap();
    println!("{policies}");
    wait_until("new calls to work with no policy", TIMEOUT, || {
        shop.new_calls() == [true; 3]
    });
    assert!(!policies.contains("198.18.") && !policies.contains("198.19."));
    workstation::both_ends_are_merged(&fixture);
    follow_guide(&fixture, "fairlead flows -n shop");
    let follower = workstation::follow_denials(&fixture);
    follow_guide(&fixture, "kubectl apply");

    wait_until("new calls to be denied", TIMEOUT, || {
        shop.new_calls() == [false; 3]
    });
    shop.use_everything();
    client.write_all(b"!").unwrap();
    server.read_exact(&mut [0]).unwrap();
    wait_for("the pool to reconnect", TIMEOUT, || {
        shop.api.enter(|| connect(DB_SERVICE, POOLED))
    });
    run_job(&fixture, "second");
    assert_eq!(shop.new_calls(), [false; 3]);

    let deny_on_n2 = |port: u16| {
        let socket = shop.outside.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.send_to(b"?", (shop.db.address, port)).unwrap();
    };
    workstation::denials_are_followed_across_a_restart(&fixture, &follower, deny_on_n2);
}

impl Shop {
    fn start(fixture: &Fixture, worker: &RealNode, outside: Netns) -> Self {
        let node = &fixture.node;
        node.netns().link(
            ("world", "198.51.100.4/24"),
            &outside,
            ("eth0", &format!("{OUTSIDE}/24")),
        );
        outside.run("ip route add 198.18.0.0/16 via 198.51.100.4");
        worker
            .netns()
            .run(&format!("ip route add {OUTSIDE} via {NODE_IP}"));
        node.create_namespace("shop");

        let backup = format!("mkdir /www; echo ok >/www/index.html; httpd -f -p {BACKUP} -h /www");
        for (name, node_name, script) in [
            ("web", "n2", "sleep 900"),
            ("api", "n1", "sleep 900"),
            ("db", "n2", backup.as_str()),
        ] {
            let mut template = template(name, node_name, script);
            template["spec"]["restartPolicy"] = "Always".into();
            let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
            node.api()
                .apply(&object("apps/v1", "Deployment", "shop", name, spec));
        }
        // The other node may hear of the job's pod a moment after it starts.
        let script = format!(
            "for try in $(seq 20); do timeout 2 wget -q -O - {DB_SERVICE}:{BACKUP} && exit; sleep 1; done; exit 1"
        );
        let job = json!({"spec": {"backoffLimit": 0, "template": template("backup", "n1", &script)}});
        let spec = json!({"schedule": "@yearly", "suspend": true, "jobTemplate": job});
        node.api()
            .apply(&object("batch/v1", "CronJob", "shop", "backup", spec));

        let mut dns = pod("kube-system/coredns", "coredns", "sleep 900");
        dns["metadata"]["labels"] = json!({"k8s-app": "kube-dns"});
        dns["spec"]["nodeName"] = "n1".into();
        dns["spec"]["containers"][0]["ports"] =
            json!([{"name": "dns", "protocol": "UDP", "containerPort": 5353}]);
        node.api().apply(&dns);
        let service = |namespace, name, selector: Value, address, ports: Value| {
            let spec = json!({"selector": selector, "clusterIP": address, "ports": ports});
            node.api().apply(&object("v1", "Service", namespace, name, spec));
        };
        let dns_ports = json!([{"protocol": "UDP", "port": 53, "targetPort": 5353}]);
        let db_ports = json!([{"name": "sql", "port": POOLED}, {"name": "backup", "port": BACKUP}]);
        service(
            "kube-system",
            "kube-dns",
            json!({"k8s-app": "kube-dns"}),
            DNS_SERVICE,
            dns_ports,
        );
        service(
            "shop",
            "api",
            json!({"app": "api"}),
            API_SERVICE,
            json!([{"port": 80, "targetPort": 8080}]),
        );
        service("shop", "db", json!({"app": "db"}), DB_SERVICE, db_ports);

        let running = |node: &RealNode, app: &str| {
            let is_it = |pod: &Value| pod["metadata"]["labels"]["app"] == app;
            let mut pod = wait_for(app, TIMEOUT, || fixture.pods("shop").into_iter().find(is_it));
            pod["apiVersion"] = "v1".into();
            pod["kind"] = "Pod".into();
            node.wait_ready(&pod)
        };
        let web = running(worker, "web");
        let api = running(node, "api");
        let db = running(worker, "db");
        let listen = |port| move || TcpListener::bind(("0.0.0.0", port)).unwrap();
        Self {
            dns: node
                .wait_ready(&dns)
                .enter(|| UdpSocket::bind("0.0.0.0:5353"))
                .unwrap(),
            _listeners: [
                web.enter(listen(80)),
                api.enter(listen(8080)),
                db.enter(listen(UNUSED)),
                outside.enter(listen(443)),
                outside.enter(listen(UNUSED)),
            ],
            web,
            api,
            db,
            outside,
        }
    }

    fn use_everything(&self) {
        let web = self.web.address.to_string();
        wait_for("a visitor to reach web", TIMEOUT, || {
            self.outside.enter(|| connect(&web, 80))
        });
        wait_for("web to reach api", TIMEOUT, || {
            self.web.enter(|| connect(API_SERVICE, 80))
        });
        wait_for("api to reach the outside", TIMEOUT, || {
            self.api.enter(|| connect(OUTSIDE, 443))
        });
        self.dns.set_read_timeout(Some(ATTEMPT)).unwrap();
        let client = self.web.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        let port = client.local_addr().unwrap().port();
        wait_until("web to reach the DNS", TIMEOUT, || {
            client.send_to(b"?", (DNS_SERVICE, 53)).is_ok()
                && self
                    .dns
                    .recv_from(&mut [0])
                    .is_ok_and(|(_, source)| source.port() == port)
        });
    }

    /// Whether each of three calls that the application never makes connects.
    fn new_calls(&self) -> [bool; 3] {
        let db = self.db.address.to_string();
        let calls = [
            self.api.enter(|| connect(&db, UNUSED)),
            self.outside.enter(|| connect(&db, UNUSED)),
            self.api.enter(|| connect(OUTSIDE, UNUSED)),
        ];
        calls.map(|call| call.is_some())
    }
}

fn connect(address: &str, port: u16) -> Option<TcpStream> {
    TcpStream::connect_timeout(
        &SocketAddr::new(address.parse::<IpAddr>().unwrap(), port),
        ATTEMPT,
    )
    .ok()
}

fn object(version: &str, kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn template(app: &str, node: &str, script: &str) -> Value {
    let mut spec = pod("shop/template", app, script)["spec"].take();
    spec["nodeName"] = node.into();
    json!({"metadata": {"labels": {"app": app}}, "spec": spec})
}

/// Runs the CronJob once, to success.
fn run_job(fixture: &Fixture, name: &str) {
    fixture.helm.run(&format!(
        "kubectl create job --namespace shop {name} --from cronjob/backup"
    ));
    fixture.helm.run(&format!(
        "kubectl wait --namespace shop job/{name} --for condition=Complete --timeout 90s"
    ));
}

/// Runs the guide's block of commands that has these words, and returns its standard error.
fn follow_guide(fixture: &Fixture, words: &str) -> String {
    let guide = fs::read_to_string(repo_root().join("docs/default-deny.md")).unwrap();
    let mut blocks = guide
        .split("```sh")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let block = blocks.find(|block| block.contains(words)).expect(words);
    let programs = Path::new(FAIRLEAD).parent().unwrap().display();
    let netns = fixture.node.netns();
    let mut shell = netns.command("sh");
    shell.args(["-ec", block]).current_dir(netns.dir()).env_clear();
    shell.env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()));
    shell
        .env("HOME", netns.dir())
        .env("KUBECONFIG", fixture.node.api().kubeconfig());
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{block}: {output:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

fn recorded_ports(fixture: &Fixture) -> Vec<Value> {
    let (_, record) = workstation::json(fixture, "flows -n shop");
    items(&record["flows"])
        .iter()
        .map(|flow| flow["port"].clone())
        .collect()
}
