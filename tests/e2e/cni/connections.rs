//! Idle and slow clients, on every listener, of a process that has 1,024 descriptors.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use fairlead_testkit::pods::Topology;
use fairlead_testkit::{Netns, TIMEOUT, require, run, tool};

use super::fixture::{Call, Fixture, policy, serving};
use crate::ipam::fixture as ipam;

const CLIENTS: usize = 1100;
/// The chart's readiness probe has this long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// Each client sends one of these, and then nothing.
const PROBE_REQUESTS: [&str; 3] = [
    "",
    "GET /healthz HTTP/1.1\r\n",
    "GET /healthz HTTP/1.1\r\nHost: n1\r\n\r\n",
];
const API_REQUESTS: [&str; 2] = [
    "",
    "POST /network/requestipconfigs HTTP/1.1\r\nHost: n1\r\nContent-Length: 99\r\n\r\n{",
];

/// The test itself holds the clients' ends, so it needs more.
fn limit_descriptors(pid: u32) {
    for (pid, limit) in [(pid, "--nofile=1024"), (std::process::id(), "--nofile=8192:")] {
        run(Command::new("prlimit").args(["--pid", &pid.to_string(), limit]));
    }
}

fn idle_clients(netns: &Netns, address: SocketAddr, requests: &[&str]) -> Vec<TcpStream> {
    let connect = |request: &&str| {
        let mut stream = TcpStream::connect_timeout(&address, PROBE_TIMEOUT).unwrap();
        // It may have been evicted already.
        _ = stream.write_all(request.as_bytes());
        stream
    };
    netns.enter(|| requests.iter().cycle().take(CLIENTS).map(connect).collect())
}

#[track_caller]
fn assert_probe_passes(netns: &Netns, address: SocketAddr) {
    let mut probe = netns
        .enter(|| TcpStream::connect_timeout(&address, PROBE_TIMEOUT))
        .unwrap();
    probe.set_read_timeout(Some(PROBE_TIMEOUT)).unwrap();
    probe
        .write_all(b"GET /healthz HTTP/1.1\r\nHost: n1\r\nConnection: close\r\n\r\n")
        .unwrap();
    let mut answer = String::new();
    probe.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
}

#[track_caller]
fn assert_all_are_closed(clients: Vec<TcpStream>) {
    for mut client in clients {
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        let error = client
            .read_to_end(&mut Vec::new())
            .err()
            .map(|error| error.kind());
        assert!(
            matches!(error, None | Some(ErrorKind::ConnectionReset)),
            "{error:?}"
        );
    }
}

#[test]
fn idle_clients_stop_neither_probes_nor_pod_starts_nor_saves() {
    require!(tool("prlimit"));
    let fixture = require!(ipam::Fixture::new([5])).flag("--roles", "policy,ipam");
    fixture.write_manifests([policy(), ipam::pod("web", &[])]);
    let agent = serving(fixture.start());
    limit_descriptors(agent.pid());
    let on_listen = idle_clients(fixture.netns(), agent.listen(), &PROBE_REQUESTS);
    let on_api = idle_clients(
        fixture.netns(),
        (Ipv4Addr::LOCALHOST, 10090).into(),
        &API_REQUESTS,
    );
    let _on_socket: Vec<_> = (0..CLIENTS)
        .map(|_| UnixStream::connect(fixture.spec.cni_socket()).unwrap())
        .collect();

    assert_probe_passes(fixture.netns(), agent.listen());
    Call::new(&fixture.spec.cni_socket(), "c1", "web").add();
    assert_eq!(fixture.request("c1", "web"), ipam::ip(5));
    assert_eq!(agent.metric("fairlead_state_errors_total"), Some(0.0));
    assert_all_are_closed(on_listen);
    assert_all_are_closed(on_api);
}

#[test]
fn idle_clients_do_not_stop_the_uninstallers_probes() {
    require!(tool("prlimit"));
    let fixture = require!(Fixture::new(Topology::Routed));
    let uninstaller = fixture.spec.start_uninstaller();
    uninstaller.wait_ready();
    limit_descriptors(uninstaller.pid());
    let netns = fixture.network.node.netns();
    let _clients = idle_clients(netns, uninstaller.listen(), &PROBE_REQUESTS);
    assert_probe_passes(netns, uninstaller.listen());
}
