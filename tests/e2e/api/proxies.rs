use std::path::Path;

use fairlead_testkit::pods::Outcome;
use fairlead_testkit::require;

use super::relay::{Protocol, Relay, SERVER_IP};
use super::{Cluster, deny_web};
use crate::linux::fixture::wait_for_all;

/// Nothing listens there, so only a proxy leads to the server.
const CLOSED_PORT: u16 = 444;

#[test]
fn the_agent_and_the_commands_use_proxies_as_kubectl_does() {
    let cluster = require!(Cluster::start());
    let [balancer, http, socks] = [Protocol::Tcp, Protocol::HttpConnect, Protocol::Socks5]
        .map(|protocol| Relay::start(cluster.fixture.netns(), protocol));
    let http_url = format!("http://me:p%40ss@127.0.0.1:{}", http.port);
    let matrix = |kubeconfig: &Path, no_proxy: &str| {
        let env = [
            ("KUBECONFIG", kubeconfig.as_os_str()),
            ("HTTPS_PROXY", http_url.as_ref()),
            ("NO_PROXY", no_proxy.as_ref()),
        ];
        let output = cluster.fairlead(&["matrix"], &env);
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        assert!(String::from_utf8_lossy(&output.stdout).contains("default/web"));
    };

    let direct = cluster.kubeconfig_via(balancer.port, None);
    matrix(&direct, "localhost,198.19.0.0/24,");
    let spec = cluster.fixture.spec.clone().env("HTTPS_PROXY", &http_url);
    let agent = spec
        .clone()
        .kubeconfig(&direct)
        .env("NO_PROXY", SERVER_IP)
        .start();
    agent.wait_ready();
    agent.kill();
    assert_eq!(http.connections().len(), 0);

    matrix(
        &cluster.kubeconfig_via(CLOSED_PORT, Some(&format!("socks5://127.0.0.1:{}", socks.port))),
        "*",
    );
    assert_eq!(
        socks.connections()[0].request,
        format!("{SERVER_IP}:{CLOSED_PORT}")
    );
    assert_eq!(http.connections().len(), 0);

    let proxied = cluster.kubeconfig_via(CLOSED_PORT, None);
    matrix(&proxied, "localhost");
    let request = &http.connections()[0].request;
    assert!(
        request.starts_with(&format!("CONNECT {SERVER_IP}:{CLOSED_PORT} ")),
        "{request}"
    );
    assert!(request.contains("Basic bWU6cEBzcw=="), "{request}");
    let agent = spec.kubeconfig(&proxied).start();
    agent.wait_ready();
    cluster.api.apply(&deny_web());
    wait_for_all(&cluster.probes, Outcome::Dropped);
}
