//! The ipam role on Windows. `azure-vnet` is a stand-in too.

mod deletes;
mod initial_acls;
mod pool;
mod reclaim;

use std::fs;
use std::path::PathBuf;

use fairlead_testkit::cns::{dynamic_container, network_config};
use fairlead_testkit::hns::{AzureVnet, Call, Entry, Object, Verb};
use fairlead_testkit::{TIMEOUT, wait_until};
use serde_json::{Value, json};

use super::fixture::Fixture;
use super::objects::{WEB, pod};
use super::on_manifests;

/// Sets the next agent up. Its pool is `198.18.0.N` for each of `hosts`.
fn with_pool(fixture: &mut Fixture, roles: &str, hosts: impl IntoIterator<Item = u8>) -> AzureVnet {
    with_containers(fixture, roles, &[dynamic_container(1, hosts)])
}

fn with_containers(fixture: &mut Fixture, roles: &str, containers: &[Value]) -> AzureVnet {
    fixture.flag("--roles", roles);
    fixture.apply([network_config(containers)]);
    AzureVnet::new(fixture.netns(), &fixture.hns)
}

fn go_stateless(fixture: &mut Fixture, vnet: &mut AzureVnet) {
    let config = json!({"ChannelMode": "CRD", "ManageEndpointState": true, "EnableAsyncPodDelete": true});
    let path = azure_file(fixture, "cns_config.json");
    fs::write(&path, config.to_string()).unwrap();
    fixture.flag("--cns-config", path.to_str().unwrap());
    vnet.is_stateless = true;
}

fn azure_file(fixture: &Fixture, name: &str) -> PathBuf {
    let dir = fixture.netns().dir().join("azure");
    fs::create_dir_all(&dir).unwrap();
    dir.join(name)
}

/// Being ready is not enough: the role stands by until Wine has freed the last agent's port.
fn serve(fixture: &mut Fixture) {
    fixture.start();
    wait_until("the agent to serve", TIMEOUT, || {
        let answer = fixture.agent().get("/readyz");
        answer.status == 200 && answer.body.contains("ipam: ready")
    });
}

/// A pod in `shop` that has no sandbox yet.
fn waiting_pod(name: &str) -> Value {
    let mut pod = pod(&format!("shop/{name}"), &[WEB]);
    pod["status"] = json!({"phase": "Pending"});
    pod
}

fn errors(operation: &str) -> String {
    format!(r#"fairlead_ipam_errors_total{{operation="{operation}"}}"#)
}

/// Only a scan for IP addresses in use lists endpoints with no filter.
fn is_scan(call: &Call) -> bool {
    (call.verb, call.object) == (Verb::Enumerate, Object::Endpoint) && !call.input.contains("Filter")
}

fn wait_for_scans(fixture: &Fixture, count: usize) {
    let mark = fixture.hns.mark();
    wait_until("more scans", TIMEOUT, || {
        fixture
            .hns
            .calls_since(mark, |finished| is_scan(&finished.call))
            .len()
            >= count
    });
}

fn stalled_scans(fixture: &Fixture) -> usize {
    let is_one = |entry: &&Entry| matches!(entry, Entry::Stalled(call) if is_scan(call));
    fixture
        .hns
        .inspect(|_, history| history.iter().filter(is_one).count())
}
