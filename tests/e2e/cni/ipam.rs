//! The binary as the IPAM plugin of the real `ptp` and `bridge`, with a stand-in for the agent's socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::{env, fs, thread};

use fairlead_cni::missed::MissedDels;
use fairlead_cni::wire::{self, Leased, Reply, Request};
use fairlead_testkit::{MissingPrerequisite, Netns, require};
use serde_json::json;

use super::fixture::{BINARY, Call};

const LEASES: [(&str, &str); 2] = [("198.18.0.5/24", "198.18.0.1"), ("2001:db8::5/64", "2001:db8::1")];

fn real_plugin(name: &str) -> Result<PathBuf, MissingPrerequisite> {
    let path = env::var_os("FAIRLEAD_NODE_RUNTIME").map(|runtime| Path::new(&runtime).join("cni").join(name));
    path.filter(|path| path.is_file())
        .ok_or_else(|| MissingPrerequisite(format!("FAIRLEAD_NODE_RUNTIME has no cni/{name}")))
}

/// Grants this many requests, and is then gone.
fn stand_in(socket: &Path, requests: usize) -> Receiver<Request> {
    let listener = UnixListener::bind(socket).unwrap();
    let (sender, received) = mpsc::channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().take(requests).map(Result::unwrap) {
            let mut line = Vec::new();
            BufReader::new(&stream).read_until(b'\n', &mut line).unwrap();
            let request = wire::decode(&line).unwrap();
            let lease = |(ip, gateway): (&str, &str)| Leased {
                address: ip.parse().unwrap(),
                gateway: gateway.parse().ok(),
            };
            let reply = match request {
                Request::Release { .. } => Reply::Done,
                _ => Reply::Leased {
                    addresses: LEASES.map(lease).into(),
                },
            };
            sender.send(request).unwrap();
            stream.write_all(&wire::encode(&reply).unwrap()).unwrap();
        }
    });
    received
}

fn wires_a_pod(plugin: &str, version: &str) {
    let binary = require!(real_plugin(plugin));
    let node = require!(Netns::new("node"));
    let pod = require!(Netns::new("pod"));
    let socket = node.dir().join("agent.sock");
    let has_check = version >= "0.4.0";
    let received = stand_in(&socket, 2 + usize::from(has_check));
    symlink(BINARY, node.dir().join("fairlead")).unwrap();
    let handle = pod.enter(|| fs::File::open("/proc/thread-self/ns/net").unwrap());
    let netns = format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        std::os::fd::AsRawFd::as_raw_fd(&handle)
    );
    let mut call = Call::new(&socket, "c1", "web-0")
        .env("CNI_NETNS", &netns)
        .env("CNI_PATH", node.dir().to_str().unwrap());
    let route = json!({"dst": "203.0.113.0/24", "gw": "198.18.0.1"});
    call.config = json!({"cniVersion": version, "name": "pods", "type": plugin, "isGateway": true,
        "ipam": {"type": "fairlead", "socket": socket, "routes": [route]}});
    let run = |call: &Call, command| {
        let answer = node.enter(|| call.run_on(&binary, command, &call.config.to_string()));
        assert!(answer.success, "{command}: {answer:?}");
        answer.output
    };

    call.config["prevResult"] = run(&call, "ADD");
    let seen = pod.run("ip addr show dev eth0; ip route");
    assert!(LEASES.iter().all(|(address, _)| seen.contains(address)), "{seen}");
    assert!(seen.contains("203.0.113.0/24 via 198.18.0.1"), "{seen}");
    let Ok(Request::Allocate(allocate)) = received.try_recv() else {
        panic!("no address was asked for")
    };
    assert_eq!(allocate.pod.unwrap().to_string(), "shop/web-0");
    let attachment = || allocate.attachment.clone();
    if has_check {
        run(&call, "CHECK");
        assert_eq!(
            received.try_recv(),
            Ok(Request::CheckLease {
                attachment: attachment()
            })
        );
    } else {
        call.config["prevResult"].take();
    }
    run(&call, "DEL");
    assert_eq!(
        received.iter().collect::<Vec<_>>(),
        [Request::Release {
            attachment: attachment()
        }]
    );
    assert!(MissedDels::of_leases(&socket).list().is_empty());
    run(&call, "DEL");
    assert_eq!(MissedDels::of_leases(&socket).list(), [attachment()].into());
}

#[test]
fn ptp_takes_our_addresses_in_each_shape_of_result() {
    for version in ["0.2.0", "0.3.1", "1.0.0"] {
        wires_a_pod("ptp", version);
    }
}

#[test]
fn bridge_takes_our_addresses() {
    wires_a_pod("bridge", "0.4.0");
}
