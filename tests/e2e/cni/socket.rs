//! The agent's socket.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use fairlead_testkit::pods::Topology;
use fairlead_testkit::{TIMEOUT, require, wait_until};

use super::fixture::{Call, Fixture, metric, wait_metric};

#[test]
fn it_is_private_survives_bad_requests_and_comes_back_if_removed() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let _agent = fixture.start(&[("web-0", "web")]);
    let socket = fixture.spec.cni_socket();
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let _silent = UnixStream::connect(&socket).unwrap();
    let endless = " ".repeat(1 << 20);
    let cases = [
        ("?\n", "cannot be read"),
        ("{\"version\":2}\n", "version 2"),
        (&endless, "longer than"),
    ];
    for (request, words) in cases {
        let mut stream = UnixStream::connect(&socket).unwrap();
        let mut reply = String::new();
        stream.write_all(request.as_bytes()).unwrap();
        BufReader::new(stream).read_line(&mut reply).unwrap();
        assert!(reply.contains("refused") && reply.contains(words), "{reply}");
    }
    fs::remove_file(&socket).unwrap();
    wait_until("a new socket", TIMEOUT, || socket.exists());
    Call::new(&socket, "c1", "web-0").add();
}

#[test]
fn a_second_agent_waits_for_it_and_is_unready_only_if_it_installs_the_plugin() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let other = require!(Fixture::new(Topology::Routed));
    let first = fixture.start(&[("web-0", "web")]);
    let socket = fixture.spec.cni_socket();
    let spec = other
        .spec
        .clone()
        .manifests(other.write_manifests(&[("web-0", "web")]))
        .flag("--cni-socket", &socket);

    let bin = other.dir().join("bin");
    let conf = other.dir().join("net.d");
    let installing = spec
        .clone()
        .switch("--install-cni")
        .flag("--cni-bin-dir", &bin)
        .flag("--cni-conf-dir", conf);
    let installing = installing.start();
    wait_until("the reason", TIMEOUT, || {
        let answer = installing.get("/readyz");
        answer.status == 503
            && ["policy: ready", "another agent"]
                .iter()
                .all(|text| answer.body.contains(text))
    });
    installing.kill();
    assert!(!bin.exists());

    let second = spec.start();
    second.wait_ready();
    second.wait_for_log(&["another agent"]);
    Call::new(&socket, "c1", "web-0").add();
    assert_eq!((metric(&first, "bindings"), metric(&second, "bindings")), (1, 0));
    first.terminate();
    wait_metric(&second, "serving", 1);
}
