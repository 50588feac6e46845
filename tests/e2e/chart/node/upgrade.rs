//! An upgrade and a rollback, under traffic in which every packet is accounted for.

use std::fs;

use fairlead_testkit::kubelet::pod;
use fairlead_testkit::pods::{Outcome, Traffic, probe_during, send};
use fairlead_testkit::{TIMEOUT, wait_until};
use serde_json::json;

use super::{Fixture, VERSION};

const NAMESPACE: &str = "steady";
const PORT: u16 = 80;

pub fn no_packet_is_leaked_or_lost(fixture: &Fixture) {
    // Bytes after the end of a program change nothing but its identity.
    let plugin = || fs::read(fixture.node.cni_bin_dir().join("fairlead")).unwrap();
    let first = plugin();
    let second = [plugin(), b"second".into()].concat();
    let binary = fixture.node.netns().dir().join("second");
    fs::write(&binary, &second).unwrap();
    fixture.import("second", &binary);

    fixture.node.create_namespace(NAMESPACE);
    let ports = json!([{"protocol": "TCP", "port": PORT}, {"protocol": "UDP", "port": PORT}]);
    let [of_server, of_client] = ["server", "client"].map(|app| json!({"matchLabels": {"app": app}}));
    for (name, spec) in [
        (
            "server",
            json!({"podSelector": of_server, "ingress": [{"from": [{"podSelector": of_client}], "ports": ports}]}),
        ),
        (
            "client",
            json!({"podSelector": of_client, "egress": [{"to": [{"podSelector": of_server}], "ports": ports}]}),
        ),
    ] {
        fixture.node.api().apply(&json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec,
        }));
    }
    let pods = ["server", "client", "stranger"].map(|app| {
        fixture
            .node
            .api()
            .apply(&pod(&format!("{NAMESPACE}/{app}"), app, "sleep 3600"))
    });
    let [server, client, stranger] = pods
        .each_ref()
        .map(|pod| fixture.node.wait_ready(pod).into_host());
    let allowed = [Traffic::Tcp(PORT), Traffic::Udp(PORT)]
        .map(|it| client.probes(&server, it))
        .concat();
    // Only the server's ingress rules stop one probe, and only the client's egress rules stop the other.
    let denied = [
        stranger.probes(&server, Traffic::Tcp(PORT)),
        client.probes(&stranger, Traffic::Udp(PORT)),
    ]
    .concat();
    wait_until("both policies", TIMEOUT, || {
        send(&denied) == [Outcome::Dropped; 2]
    });

    let runs = |tag: &str, binary: &[u8]| {
        let agents = fixture.pods("kube-system");
        assert_eq!(agents.len(), 1);
        assert_eq!(
            agents[0]["spec"]["containers"][0]["image"],
            format!("localhost/fairlead:{tag}")
        );
        assert_eq!(agents[0]["status"]["containerStatuses"][0]["restartCount"], 0);
        assert!(plugin() == binary, "the plugin is not that of {tag}");
    };
    let stats = probe_during(&allowed, &denied, || {
        fixture.upgrade(&json!({"image": {"tag": "second"}}));
        runs("second", &second);
        fixture.helm.run("helm rollback fairlead");
        fixture.helm.wait_for_rollout();
        runs(VERSION, &first);
    });
    println!("{stats}");
    stats.assert_clean();
    for pod in &pods {
        fixture.node.api().delete(pod);
    }
}
