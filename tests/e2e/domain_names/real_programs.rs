//! A real DNS server, dnsmasq, and a real client: curl, with glibc's resolver and a pod's search domains.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener};
use std::process::Output;
use std::thread;

use fairlead_testkit::dns::Query;
use fairlead_testkit::pods::{Host, assert_dropped};
use fairlead_testkit::{Process, TIMEOUT, require, tool, wait_until};

use super::fixture::*;
use crate::linux::objects::local;

const HTTP_PORT: u16 = 8080;
const CURL_TIMED_OUT: i32 = 28;

#[test]
fn curl_reaches_the_allowed_names_that_dnsmasq_serves_and_no_other() {
    require!(tool("dnsmasq").and(tool("curl")).and(tool("unshare")));
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        let backend = node.fixture.pod(54);
        add_service(&node.fixture, 1, &backend);
        let [api, forbidden] = [1, 2].map(|number| node.fixture.outside(number));
        // So many addresses do not fit a datagram, and glibc asks again over TCP.
        let many: Vec<_> = (100..140)
            .flat_map(|n| [format!("203.0.113.{n}"), format!("2001:db8:e::{n}")])
            .collect();
        let bucket = node
            .fixture
            .remote_at(&many.iter().map(String::as_str).collect::<Vec<_>>());
        let _dnsmasq = dnsmasq(
            &backend,
            [
                ("host.provider.test", &api),
                ("other.test", &forbidden),
                ("bucket.cdn.test", &bucket),
            ],
        );
        node.apply([local("kube-system/dnsmasq", &backend)]);
        wait_until("dnsmasq to answer", TIMEOUT, || {
            let query = impatient(Query::new(service(1)[0], "other.test"));
            node.web.netns().enter(|| query.send()).is_ok()
        });

        let listener = api
            .netns()
            .enter(|| TcpListener::bind(("::", HTTP_PORT)))
            .unwrap();
        thread::spawn(move || serve_http(&listener, 4));
        assert_dropped(&node.calls(&api));
        for resolver in service(1) {
            for name in [API, "bucket.cdn.test"] {
                let output = curl(&node.web, resolver, name, "60");
                assert_eq!(output.stdout, b"hello", "{name}: {output:?}");
            }
        }
        wait_until("a denial with the name", TIMEOUT, || {
            let output = curl(&node.web, service(1)[0], "other.test", "0.5");
            assert_eq!(output.status.code(), Some(CURL_TIMED_OUT), "{output:?}");
            (node.fixture.agent().logs().iter()).any(|line| line["destination_name"] == "other.test")
        });
        assert_dropped(&node.calls(&forbidden));
    }
}

/// It has no upstream server, reads none of this machine's files, and gives a TTL of 0, as by default.
fn dnsmasq(host: &Host, names: [(&str, &Host); 3]) -> Process {
    let mut command = host.netns().command("dnsmasq");
    command.args([
        "--no-daemon",
        "--conf-file=/dev/null",
        "--no-resolv",
        "--no-hosts",
        "--local=/#/",
    ]);
    command.args([
        format!("--port={BACKEND_PORT}"),
        format!("--cname={API},{}", names[0].0),
    ]);
    for (name, server) in names {
        command.args(
            server
                .addresses()
                .iter()
                .map(|address| format!("--host-record={name},{address}")),
        );
    }
    Process::spawn("dnsmasq", &mut command)
}

/// Connects in the resolver's family. A private mount namespace gives curl a pod's `resolv.conf`.
fn curl(pod: &Host, resolver: IpAddr, name: &str, seconds: &str) -> Output {
    let dir = pod.netns().dir();
    let search = "search default.svc.cluster.local svc.cluster.local cluster.local";
    fs::write(
        dir.join("resolv.conf"),
        format!("nameserver {resolver}\n{search}\noptions ndots:5\n"),
    )
    .unwrap();
    fs::write(dir.join("nsswitch.conf"), "hosts: dns\n").unwrap();
    let script =
        r#"for file in resolv.conf nsswitch.conf; do mount --bind $file /etc/$file; done; exec curl "$@""#;
    let family = if resolver.is_ipv4() { "--ipv4" } else { "--ipv6" };
    let mut command = pod.netns().command("unshare");
    command
        .current_dir(dir)
        .args(["--mount", "--propagation=private", "sh", "-ec", script, "sh"]);
    command.args([
        "--disable",
        "--silent",
        "--show-error",
        "--noproxy",
        "*",
        family,
        "--max-time",
        seconds,
    ]);
    command
        .arg(format!("http://{name}:{HTTP_PORT}/"))
        .output()
        .unwrap()
}

fn serve_http(listener: &TcpListener, requests: usize) {
    for mut connection in listener.incoming().flatten().take(requests) {
        let _end_of_request = BufReader::new(&connection)
            .lines()
            .map_while(Result::ok)
            .find(String::is_empty);
        let _ = connection.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello");
    }
}
