//! Our own plugin as `"ipam": {"type": "fairlead"}`, with the Node's pod CIDRs. The test plays `ptp`.

use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::*;
use crate::cni::fixture::{Call, TRY_AGAIN};
use crate::linux::objects::{node, with};

#[test]
fn pod_cidrs_are_handed_out_as_host_local_would_and_none_leaks() {
    let fixture = require!(Fixture::new([])).flag("--ipam-pool", "pod-cidrs");
    let bin = fixture.path("bin");
    let fixture = Fixture::flag(fixture, "--cni-bin-dir", bin.to_str().unwrap());
    let spec = fixture
        .spec
        .clone()
        .switch("--install-cni")
        .flag("--cni-conf-dir", fixture.path("net.d"));
    let spec = spec.manifests(fixture.path("cluster.json"));
    fixture.write_manifests([with(
        node(),
        "spec/podCIDRs",
        json!(["198.18.0.0/29", "2001:db8::/64"]),
    )]);
    let call = |container: &str| {
        let config = json!({"cniVersion": "1.1.0", "name": "pods", "type": "ptp",
            "ipam": {"type": "fairlead", "socket": spec.cni_socket(), "routes": [{"dst": "0.0.0.0/0"}]}});
        Call {
            config,
            ..Call::new(&spec.cni_socket(), container, container)
        }
    };
    let agent = spec.start();
    agent.wait_ready();
    assert!(bin.join("fairlead").exists() && !fixture.path("net.d").exists());
    assert_eq!(
        fixture.raw_request("c1", "web"),
        None,
        "CNS's API is not served unless asked for"
    );

    assert_eq!(
        call("c1").run("ADD").output["ips"],
        json!([
        {"address": "198.18.0.2/29", "gateway": "198.18.0.1"}, {"address": "2001:db8::2/64", "gateway": "2001:db8::1"}])
    );
    assert!(
        ["c2", "c3", "c4", "c5"]
            .iter()
            .all(|container| call(container).run("ADD").success)
    );
    call("c6").run("ADD").assert_error(TRY_AGAIN, "the pool is full");
    call("c1").succeeds("CHECK");
    call("c1").succeeds("DEL");
    assert!(!call("c1").run("CHECK").success);

    agent.kill();
    assert!(call("c2").run("DEL").success);
    let agent = spec.start();
    wait_until("the missed DEL", TIMEOUT, || {
        agent.metric(&released("missed-release")) == Some(2.0)
    });
    agent.wait_ready();
    let valid = json!([{"containerID": "c5", "ifname": "eth0"}]);
    call("none")
        .with("cni.dev/valid-attachments", valid)
        .succeeds("GC");
    assert_eq!(
        [released("gc"), addresses("assigned")].map(|name| agent.metric(&name)),
        [Some(4.0), Some(2.0)]
    );
    call("c5").succeeds("CHECK");
}
