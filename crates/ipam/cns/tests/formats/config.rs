use std::fs;
use std::time::Duration;

use fairlead_cns::config::Config;
use fairlead_cns::conflist::{Conflist, Scenario};
use fairlead_testkit::{require, upstream_data};
use serde_json::{Value, json};

fn read(text: &str) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Config::read(&file).map_err(|error| error.problem.to_string())
}

#[test]
#[cfg_attr(windows, ignore = "the samples for Linux generate a conflist")]
fn every_sample_is_read_or_refused_by_name() {
    let dir = require!(upstream_data("cns/config"));
    let describe = |config: Config| {
        let switches = [
            (config.manage_endpoint_state, "manage "),
            (config.program_snat, "snat "),
            (config.async_delete, "async "),
            (config.metrics_address == "0.0.0.0:10092".parse().ok(), "metrics "),
        ];
        let on: String = switches
            .iter()
            .filter(|(on, _)| *on)
            .map(|(_, name)| *name)
            .collect();
        format!("{on}{:?}", config.conflist.map(|conflist| conflist.scenario))
    };
    let samples = [
        (
            "azcnichainedciliumconfigmap.yaml",
            "manage async metrics Some(ChainedCilium)",
        ),
        ("azurecnidualstackoverlaylinuxconfigmap.yaml", "Some(Overlay)"),
        ("azurecnidualstackoverlaywindowsconfigmap.yaml", "metrics None"),
        ("azurecnioverlaylinuxconfigmap.yaml", "async Some(V4Overlay)"),
        ("azurecnioverlaywindowsconfigmap.yaml", "async metrics None"),
        (
            "azurestatelesscnioverlaywindowsconfigmap.yaml",
            "manage async metrics None",
        ),
        ("ciliumconfigmap.yaml", "manage snat async Some(Cilium)"),
        ("ciliumnodesubnetconfigmap.yaml", "ChannelMode AzureHost asks for"),
        ("cns_config.json", "ChannelMode Direct asks for"),
        ("overlayconfigmap.yaml", "manage async Some(Cilium)"),
        ("swiftlinuxconfigmap.yaml", "async None"),
        ("swiftwindowsconfigmap.yaml", "async None"),
    ];
    assert_eq!(fs::read_dir(&dir).unwrap().count(), samples.len());
    for (name, expected) in samples {
        let found = Config::read(dir.join(name)).map_or_else(|error| error.problem.to_string(), describe);
        assert!(found.starts_with(expected), "{name}: {found}");
    }
}

#[test]
fn a_file_is_read_as_go_reads_it() {
    let bare = Config {
        async_delete: false,
        ..Config::default()
    };
    assert_eq!(
        read(r#"{"channelmode": "CRD", "IPv6PrefixClamp": 0, "WireserverIP": null, "x": 1}"#),
        Ok(bare.clone())
    );
    let json = r#"{"ChannelMode": "CRD", "ipv6prefixclamp": 124, "WIRESERVERIP": "192.0.2.9:8080", "EnableSubnetScarcity": true,
        "SyncHostNCVersionIntervalMs": 50, "MetricsBindAddress": "localhost:9", "AsyncPodDeletePath": "/d"}"#;
    let expected = Config {
        ipv6_prefix_clamp: 124,
        wireserver: Some("192.0.2.9:8080".into()),
        subnet_scarcity: true,
        sync_interval: Duration::from_millis(50),
        metrics_address: "127.0.0.1:9".parse().ok(),
        async_delete_path: "/d".into(),
        ..bare
    };
    assert_eq!(read(&format!("\u{feff}{json}")), Ok(expected.clone()));
    assert_eq!(
        read(&json!({"kind": "ConfigMap", "data": {"cns_config.json": json}}).to_string()),
        Ok(expected)
    );
}

#[test]
fn tabs_escapes_and_repeated_keys_are_read_as_json() {
    let text = "{\r\n\t\"ChannelMode\":\t\"Direct\",\r\n\t\"ChannelMode\":\"CRD\",\r\n\t\"AsyncPodDeletePath\": \"C:\\\\k\\/\\u0064 #1\"\r\n}\r\n";
    assert_eq!(read(text).unwrap().async_delete_path.to_str(), Some(r"C:\k/d #1"));
}

#[test]
fn a_mistake_or_a_mode_that_we_lack_is_named() {
    let named = |text: &str, name: &str| {
        let error = read(text).unwrap_err();
        assert!(error.contains(name), "{text}: {error}");
    };
    for (key, value) in [
        ("ChannelMode", json!("")),
        ("ChannelMode", json!("Managed")),
        ("ChannelMode", json!("MultiTenantCRD")),
        ("ChannelMode", json!("crd")),
        ("EnableSwiftV2", json!(true)),
        ("EnableSwiftV2PrefixAllocation", json!(true)),
        ("EnableSwiftV1DualStack", json!(true)),
        ("EnableHomeAZ", json!(true)),
        ("UseHTTPS", json!(true)),
        ("ManageEndpointState", json!("true")),
        ("IPv6PrefixClamp", json!(119)),
        ("IPv6PrefixClamp", json!(376)),
        ("SyncHostNCVersionIntervalMs", json!(-1)),
        ("MetricsBindAddress", json!(":65536")),
        ("WireserverIP", json!("http://192.0.2.9")),
    ] {
        let mut file = json!({"ChannelMode": "CRD"});
        file[key] = value;
        named(&file.to_string(), key);
    }
    if cfg!(unix) {
        let generating =
            r#"{"ChannelMode": "CRD", "EnableCNIConflistGeneration": true, "CNIConflistScenario": "#;
        named(
            &format!(r#"{generating}"swift"}}"#),
            "CNIConflistFilepath: is needed",
        );
        named(
            &format!(r#"{generating}"flannel"}}"#),
            "expected one of swift, v4overlay",
        );
    }
    named("", "neither");
    named("{", "not JSON");
    named("kind: Pod", "neither");
    named("kind: ConfigMap", "has no cns_config.json");
}

#[test]
fn each_scenario_equals_what_cns_generates() {
    let dir = require!(upstream_data("cns/conflist"));
    for (scenario, sample) in [
        ("swift", "azure-linux-swift"),
        ("v4overlay", "azure-linux-swift-v4overlay"),
        ("overlay", "azure-linux-swift-overlay"),
        ("dualStackOverlay", "azure-linux-swift-dualstack-overlay"),
        ("cilium", "cilium"),
        ("azurecni-chained-cilium", "azure-chained-cilium"),
    ] {
        let conflist = Conflist {
            scenario: scenario.parse().unwrap(),
            path: dir.join(format!("{sample}.conflist")),
        };
        let [ours, theirs] = [conflist.content(), fs::read_to_string(&conflist.path).unwrap()]
            .map(|text| serde_json::from_str::<Value>(&text).unwrap());
        assert_eq!(ours, theirs, "{scenario}");
    }
}

#[test]
fn a_conflist_is_written_only_if_it_differs() {
    let dir = tempfile::tempdir().unwrap();
    let conflist = Conflist {
        scenario: Scenario::Overlay,
        path: dir.path().join("net.d/15.conflist"),
    };
    assert!(conflist.write().unwrap());
    let compact = conflist.content().replace(['\n', ' '], "");
    fs::write(&conflist.path, &compact).unwrap();
    assert!(!conflist.write().unwrap());
    assert_eq!(fs::read_to_string(&conflist.path).unwrap(), compact);
    fs::write(&conflist.path, "{").unwrap();
    assert!(conflist.write().unwrap());
    assert_eq!(fs::read_to_string(&conflist.path).unwrap(), conflist.content());
}
