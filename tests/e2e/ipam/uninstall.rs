//! `fairlead uninstall` after the role has run.

use std::fs;

use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::*;

#[test]
fn the_leases_go_once_no_conflist_needs_us_and_azures_files_stay() {
    let fixture = require!(Fixture::new([5]));
    let dir = fixture.path("net.d");
    let generated = fixture.path("net.d/15-azure.conflist");
    fs::create_dir(&dir).unwrap();
    let fixture = fixture
        .flag("--cni-conf-dir", dir.to_str().unwrap())
        .with_cns_config(json!({
            "ManageEndpointState": true, "EnableCNIConflistGeneration": true,
            "CNIConflistScenario": "overlay", "CNIConflistFilepath": generated,
        }));
    let agent = fixture.start();
    fixture.request("c1", "web");
    wait_until("the conflist", TIMEOUT, || generated.exists());
    assert!(agent.terminate().success());
    let pending = fixture.path("azure/deleteIDs/c1");
    fs::write(&pending, "c1-eth0").unwrap();
    let azures = || {
        [&generated, &pending, &fixture.path("azure/azure-endpoints.json")].map(|it| fs::read(it).unwrap())
    };
    let before = azures();
    let leases = fixture.spec.state_dir().join("ipam.json");
    let uninstall = |code| {
        let mut command = fixture.netns().command(FAIRLEAD);
        let output = command
            .args(fixture.spec.uninstall_arguments())
            .args(["-o", "json"])
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };

    let leased = dir.join("10-leased.conflist");
    fs::write(
        &leased,
        json!({"plugins": [{"type": "ptp", "ipam": {"type": "fairlead"}}]}).to_string(),
    )
    .unwrap();
    let error = uninstall(2)["error"].to_string();
    assert!(
        error.contains("10-leased.conflist still uses our plugin for addresses; drain"),
        "{error}"
    );
    assert!(leases.exists());

    fs::remove_file(leased).unwrap();
    assert!(uninstall(0)["left"].to_string().contains("for Azure CNS"));
    assert!(!leases.exists());
    assert_eq!(azures(), before);
}
