//! Default settings, with a real API server, the real kube-proxy in nftables mode, and DNS on another node.
//!
//! kube-proxy runs `nft`, which has crashed on the sets of other programs' tables.

use std::fs;
use std::net::IpAddr;

use fairlead_testkit::dns::Query;
use fairlead_testkit::kubelet::TwoNodes;
use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped, send};
use fairlead_testkit::{ApiServer, TIMEOUT, require, upstream_data, wait_until};
use serde_json::json;

use super::fixture::*;
use crate::linux::fixture::{FAIRLEAD, wait_for_all};

const COREDNS: &str = "198.18.2.53";

#[test]
fn the_clusters_dns_is_trusted_by_default_and_kube_proxy_keeps_working() {
    let definition = require!(upstream_data("cnp/crds/experimental.yaml"));
    let cluster = require!(TwoNodes::start());
    let api = cluster.api();
    api.apply_yaml(&fs::read_to_string(definition).unwrap());
    cluster.create_default_account("default");
    api.create_pod("default/web", "n1", &[], &["198.18.1.10"]);
    let attach = |node, address: &str| cluster.attach(node, address.parse().unwrap());
    let web = attach("n1", "198.18.1.10");
    let [first, second] = ["203.0.113.1", "203.0.113.2"].map(|address| attach("n2", address));
    let zone = Zone::default();
    let coredns = attach("n2", COREDNS);
    let _resolver = zone.serve(&coredns, BACKEND_PORT);
    let resolves = |resolver| {
        web.netns()
            .enter(|| impatient(Query::new(resolver, API)).send())
            .is_ok()
    };

    let kube_dns = create_service(api, "kube-dns");
    wait_until("the definition to be served", TIMEOUT, || {
        let path = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";
        api.request("GET", path, "application/json", &json!(null)).status == 200
    });
    api.apply(&allow_list(&PATTERNS));
    let agent = cluster.agent("n1", FAIRLEAD).roles("policy").start();
    wait_for_all(&calls(&web, &first), Outcome::Dropped);

    // It starts beside our sets, and later programs another Service beside their elements.
    let mut kube_proxy = require!(cluster.start_kube_proxy("n1"));
    zone.set(API, records(API, LONG_TTL, &first));
    wait_until("the name to be allowed", TIMEOUT, || {
        resolves(kube_dns) && !send(&calls(&web, &first)).contains(&Outcome::Dropped)
    });
    let untrusted = create_service(api, "other-dns");
    zone.set(API, records(API, LONG_TTL, &second));
    wait_until("kube-proxy to program another Service", TIMEOUT, || {
        resolves(untrusted)
    });
    assert_dropped(&calls(&web, &second));
    wait_until("the cluster's DNS to answer", TIMEOUT, || resolves(kube_dns));
    assert_answered(&[calls(&web, &first), calls(&web, &second)].concat());

    assert!(kube_proxy.exit_status().is_none() && !kube_proxy.output().contains("nftables sync failed"));
    assert_eq!(agent.metric("fairlead_dns_write_failures_total"), Some(0.0));
}

/// Returns its ClusterIP. The EndpointSlice is the one that a controller would write.
fn create_service(api: &ApiServer, name: &str) -> IpAddr {
    api.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"namespace": "kube-system", "name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4", "ports": [{"name": "dns", "protocol": "UDP", "port": BACKEND_PORT}],
        "endpoints": [{"addresses": [COREDNS], "nodeName": "n2", "conditions": {"ready": true}}],
    }));
    let service = api.apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "kube-system", "name": name},
        "spec": {"ports": [{"name": "dns", "protocol": "UDP", "port": 53, "targetPort": BACKEND_PORT}]},
    }));
    service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap()
}
