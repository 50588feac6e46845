//! What Azure's plugins and an operator get from the API.

use fairlead_testkit::cns::{Wireserver, dynamic_container, network_config, overlay_container, request};
use fairlead_testkit::pods::Topology;
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::*;

#[test]
fn a_reply_has_what_the_plugins_read_and_a_released_address_is_reused_last() {
    let fixture = require!(Fixture::new(5..=7));
    let agent = fixture.start();
    let entry = &fixture.raw_request("c1", "web").unwrap()["podIPInfo"][0];
    assert_eq!(
        entry["PodIPConfig"],
        json!({"IPAddress": ip(5), "PrefixLength": 16})
    );
    assert_eq!(
        entry["NetworkContainerPrimaryIPConfig"]["GatewayIPAddress"],
        "198.18.255.1"
    );
    // With no wireserver, this comes from the node's own interface.
    let host = json!({"Gateway": "198.51.100.1", "PrimaryIP": "198.51.100.4", "Subnet": "198.51.100.0/24"});
    assert_eq!(entry["HostPrimaryIPInfo"], host);
    assert_eq!(fixture.request("c1", "web"), ip(5));

    fixture.release("c1");
    fixture.release("unknown");
    let singular = fixture
        .call("POST", "/network/requestipconfig", &request("c2", "db"))
        .unwrap();
    assert_eq!(singular["PodIpInfo"]["PodIPConfig"]["IPAddress"], ip(6));
    assert_eq!(
        ["c3", "c4"].map(|container| fixture.request(container, container)),
        [ip(7), ip(5)]
    );
    fixture.call("POST", "/network/releaseipconfig", &request("c2", "db"));

    let context = fixture.call("GET", "/debug/podcontext", &Value::Null).unwrap();
    assert_eq!(
        context["PodContext"],
        json!({"c3-eth0": ["ip-7"], "c4-eth0": ["ip-5"]})
    );
    for (name, value) in [
        ("pod_allocated_ips", 2.0),
        ("available_ips", 1.0),
        ("total_ips", 4.0),
        ("batch_size", 16.0),
    ] {
        assert_eq!(agent.metric(&format!("cx_ipam_{name}")), Some(value), "{name}");
    }
    let metrics = agent.get("/metrics").body;
    assert!(
        metrics.contains(r#"cx_ipam_max_ips{subnet="podnet",subnet_cidr="198.18.0.0/16","#),
        "{metrics}"
    );
    assert!(
        metrics.contains(r#"http_request_latency_seconds_count{url="/network/requestipconfigs""#),
        "{metrics}"
    );
    assert_eq!(metrics.matches("# EOF").count(), 1);

    assert_eq!(
        fixture
            .send("POST", "/network/requestipconfigs", &" ".repeat(70_000))
            .unwrap()
            .status,
        413
    );
    wait_until("status to show the pool", TIMEOUT, || {
        let status = fixture.netns().run(&format!(
            "{FAIRLEAD} status --state-dir {} || true",
            fixture.spec.state_dir().display()
        ));
        status.contains("addresses: 2 assigned, 1 available") && status.contains("shop/c3  198.18.0.7  c3")
    });
}

#[test]
fn several_containers_of_each_kind_give_one_address_of_each_family() {
    let block = json!({"id": "b", "assignmentMode": "static", "type": "vnetblock", "nodeIP": "198.51.100.4",
        "primaryIP": "198.18.2.0/31", "subnetAddressSpace": "198.18.0.0/16", "defaultGateway": "198.18.255.1",
        "ipAssignments": [{"name": "more", "ip": "198.18.3.0/31"}]});
    let v4 = overlay_container("o4", "198.18.1.0/31");
    let v6 = overlay_container("o6", "2001:db8:0:1::/64");
    let fixture = require!(Fixture::with_topology(
        Topology::Routed,
        &[dynamic_container(1, [5]), block, v4, v6]
    ));
    let _agent = fixture.start();
    let (v6, v4): (Vec<_>, Vec<_>) = fixture
        .drain()
        .into_iter()
        .partition(|address| address.contains(':'));
    assert_eq!(
        v4,
        ["0.5", "1.0", "1.1", "2.0", "2.1", "3.0", "3.1"].map(|host| format!("198.18.{host}"))
    );
    assert_eq!((v6.len(), fixture.owners().len()), (7, 14));
}

#[test]
fn a_new_address_waits_for_the_wireserver_and_so_does_the_conflist() {
    let fixture = require!(Fixture::new([5]));
    let wireserver = Wireserver::start(fixture.netns());
    let conflist = fixture.path("net.d/10-azure.conflist");
    let mut fixture = fixture
        .flag("--wireserver", &wireserver.address())
        .with_cns_config(json!({
            "SyncHostNCVersionIntervalMs": 100, "EnableCNIConflistGeneration": true,
            "CNIConflistScenario": "swift", "CNIConflistFilepath": conflist,
        }));
    let agent = fixture.launch();
    wait_until("the reason", TIMEOUT, || {
        agent.get("/readyz").body.contains("wireserver to confirm")
    });
    assert!(fixture.request_error("c1", "web").contains("not yet programmed"));
    assert_eq!(
        (agent.metric(&requests("not-programmed")), conflist.exists()),
        (Some(1.0), false)
    );

    wireserver.program("NC-1", 1);
    agent.wait_ready();
    wait_until("the conflist", TIMEOUT, || conflist.exists());
    assert_eq!(fixture.request("c1", "web"), ip(5));
    assert!(
        fixture
            .request_error("c2", "db")
            .contains("waiting on Azure CNS to allocate more")
    );

    fixture.config = network_config(&[dynamic_container(2, [5, 6])]);
    fixture.write_manifests([]);
    wait_metric(&agent, &addresses("pending-programming"), 1);
    fixture.release("c1");
    agent.kill();
    // What was confirmed is remembered, so a silent wireserver stops no pod.
    drop(wireserver);
    let _agent = fixture.start();
    assert_eq!(fixture.drain(), ips([5]));
}

#[test]
fn a_late_release_of_an_earlier_sandbox_frees_only_its_own_address() {
    let fixture = require!(Fixture::new(5..=8));
    let _agent = fixture.start();
    // They share their first 8 characters, and so their interface's name.
    let earlier = fixture.request("3f813b02aa", "web");
    let later = fixture.request("3f813b02bb", "web");
    fixture.release("3f813b02aa");
    assert_eq!((earlier, later, fixture.drain()), (ip(5), ip(6), ips([5, 7, 8])));
}

#[test]
fn endpoint_records_are_kept_as_cns_keeps_them() {
    let fixture = require!(Fixture::new(5..=8)).managing_endpoints();
    let agent = fixture.start();
    fixture.request("c1", "web");
    let update = json!({"eth0": {"NICType": "InfraNIC", "HostVethName": "azv1"}});
    assert_eq!(
        fixture.call("PATCH", "/network/endpoints/c1", &update).unwrap()["ReturnCode"],
        0
    );
    agent.kill();

    let _agent = fixture.start();
    assert_eq!(fixture.request("c1", "web"), ip(5));
    let record = json!({"PodName": "web", "PodNamespace": "shop", "IfnameToIPMap": {"eth0":
        {"IPv4": [{"IP": ip(5), "Mask": "//8AAA=="}], "NICType": "InfraNIC", "HostVethName": "azv1"}}});
    assert_eq!(
        fixture.read("azure/azure-endpoints.json"),
        json!({"Endpoints": {"c1": record}})
    );
    assert_eq!(
        fixture
            .call("GET", "/network/endpoints/c1", &Value::Null)
            .unwrap()["endpointInfo"],
        record
    );
    fixture.release("c1");
    assert_eq!(
        fixture
            .call("GET", "/network/endpoints/c1", &Value::Null)
            .unwrap()["response"]["ReturnCode"],
        14
    );
    assert_eq!(
        fixture.read("azure/azure-endpoints.json"),
        json!({"Endpoints": {}})
    );
}

#[test]
fn outside_an_overlay_azure_vnet_gets_ipv4_last() {
    let mut dual = dynamic_container(1, [5]);
    dual["primaryIPV6"] = "2001:db8::4".into();
    dual["subnetAddressSpaceV6"] = "2001:db8::/64".into();
    dual["ipAssignments"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "v6", "ip": "2001:db8::5"}));
    let fixture = require!(Fixture::with_topology(Topology::Routed, &[dual]));
    let _agent = fixture.start();
    assert_eq!(
        fixture.try_request("c1", "web"),
        Some(Ok(vec!["2001:db8::5".into(), ip(5)]))
    );
}
