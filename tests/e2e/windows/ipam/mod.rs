//! The ipam role on Windows. `azure-vnet` is a stand-in too.

mod births;
mod deletes;
mod pool;
mod reclaim;

use std::fs;
use std::path::PathBuf;

use fairlead_testkit::cns::{dynamic_container, network_config};
use fairlead_testkit::hns::{AzureVnet, Call, Entry, Verb};
use fairlead_testkit::{TIMEOUT, wait_until};
use serde_json::{Value, json};

use super::bed::Bed;
use super::objects::{WEB, pod};
use super::on_manifests;

/// Sets the next agent up. Its pool is `198.18.0.N` for each of `hosts`.
fn with_pool(bed: &mut Bed, roles: &str, hosts: impl IntoIterator<Item = u8>) -> AzureVnet {
    with_containers(bed, roles, &[dynamic_container(1, hosts)])
}

fn with_containers(bed: &mut Bed, roles: &str, containers: &[Value]) -> AzureVnet {
    bed.flag("--roles", roles);
    bed.apply([network_config(containers)]);
    AzureVnet::new(bed.netns(), &bed.hns)
}

fn go_stateless(bed: &mut Bed, vnet: &mut AzureVnet) {
    let config = json!({"ChannelMode": "CRD", "ManageEndpointState": true, "EnableAsyncPodDelete": true});
    let path = azure_file(bed, "cns_config.json");
    fs::write(&path, config.to_string()).unwrap();
    bed.flag("--cns-config", path.to_str().unwrap());
    vnet.is_stateless = true;
}

fn azure_file(bed: &Bed, name: &str) -> PathBuf {
    let folder = bed.netns().dir().join("azure");
    fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// Being ready is not enough: the role stands by until Wine has freed the last agent's port.
fn serve(bed: &mut Bed) {
    bed.start();
    wait_until("the agent to serve", TIMEOUT, || {
        let answer = bed.agent().get("/readyz");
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

/// Only a survey lists with no filter.
fn is_survey(call: &Call) -> bool {
    call.verb == Verb::Enumerate && !call.input.contains("Filter")
}

fn wait_for_surveys(bed: &Bed, count: usize) {
    let mark = bed.hns.mark();
    wait_until("more surveys", TIMEOUT, || {
        bed.hns
            .calls_since(mark, |finished| is_survey(&finished.call))
            .len()
            >= count
    });
}

fn stalled_surveys(bed: &Bed) -> usize {
    let is_one = |entry: &&Entry| matches!(entry, Entry::Stalled(call) if is_survey(call));
    bed.hns
        .inspect(|_, history| history.iter().filter(is_one).count())
}
