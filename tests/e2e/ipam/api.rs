//! What Azure's plugins and an operator get from the API.

use fairlead_testkit::cns::{Wireserver, dynamic_container, network_config, overlay_container, request};
use fairlead_testkit::pods::Wiring;
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::bed::*;

#[test]
fn a_reply_has_what_the_plugins_read_and_a_released_address_is_reused_last() {
    let bed = require!(Bed::new(5..=7));
    let agent = bed.start();
    let entry = &bed.ask("c1", "web").unwrap()["podIPInfo"][0];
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
    assert_eq!(bed.request("c1", "web"), ip(5));

    bed.release("c1");
    bed.release("unknown");
    let singular = bed
        .call("POST", "/network/requestipconfig", &request("c2", "db"))
        .unwrap();
    assert_eq!(singular["PodIpInfo"]["PodIPConfig"]["IPAddress"], ip(6));
    assert_eq!(
        ["c3", "c4"].map(|container| bed.request(container, container)),
        [ip(7), ip(5)]
    );
    bed.call("POST", "/network/releaseipconfig", &request("c2", "db"));

    let context = bed.call("GET", "/debug/podcontext", &Value::Null).unwrap();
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
        bed.send("POST", "/network/requestipconfigs", &" ".repeat(70_000))
            .unwrap()
            .status,
        413
    );
    wait_until("status to show the pool", TIMEOUT, || {
        let status = bed.netns().run(&format!(
            "{FAIRLEAD} status --state-dir {} || true",
            bed.spec.state_dir().display()
        ));
        status.contains("addresses: 2 assigned, 1 available") && status.contains("shop/c3  198.18.0.7  c3")
    });
}

#[test]
fn several_containers_of_each_kind_give_one_address_of_each_family() {
    let block = json!({"id": "b", "assignmentMode": "static", "type": "vnetblock", "nodeIP": "198.51.100.4",
        "primaryIP": "198.18.2.0/31", "subnetAddressSpace": "198.18.0.0/16", "defaultGateway": "198.18.255.1",
        "ipAssignments": [{"name": "more", "ip": "198.18.3.0/31"}]});
    let (v4, v6) = (
        overlay_container("o4", "198.18.1.0/31"),
        overlay_container("o6", "2001:db8:0:1::/64"),
    );
    let bed = require!(Bed::wired(
        Wiring::Routed,
        &[dynamic_container(1, [5]), block, v4, v6]
    ));
    let _agent = bed.start();
    let (v6, v4): (Vec<_>, Vec<_>) = bed.drain().into_iter().partition(|address| address.contains(':'));
    assert_eq!(
        v4,
        ["0.5", "1.0", "1.1", "2.0", "2.1", "3.0", "3.1"].map(|host| format!("198.18.{host}"))
    );
    assert_eq!((v6.len(), bed.owners().len()), (7, 14));
}

#[test]
fn a12_a_new_address_waits_for_the_wireserver_and_so_does_the_conflist() {
    let bed = require!(Bed::new([5]));
    let (wireserver, conflist) = (
        Wireserver::start(bed.netns()),
        bed.path("net.d/10-azure.conflist"),
    );
    let mut bed = bed
        .flag("--wireserver", &wireserver.address())
        .with_cns_config(json!({
            "SyncHostNCVersionIntervalMs": 100, "EnableCNIConflistGeneration": true,
            "CNIConflistScenario": "swift", "CNIConflistFilepath": conflist,
        }));
    let agent = bed.launch();
    wait_until("the reason", TIMEOUT, || {
        agent.get("/readyz").body.contains("wireserver to confirm")
    });
    assert!(bed.refusal("c1", "web").contains("not yet programmed"));
    assert_eq!(
        (agent.metric(&requests("not-programmed")), conflist.exists()),
        (Some(1.0), false)
    );

    wireserver.program("NC-1", 1);
    agent.wait_ready();
    wait_until("the conflist", TIMEOUT, || conflist.exists());
    assert_eq!(bed.request("c1", "web"), ip(5));
    assert!(
        bed.refusal("c2", "db")
            .contains("waiting on Azure CNS to allocate more")
    );

    bed.config = network_config(&[dynamic_container(2, [5, 6])]);
    bed.declare([]);
    wait_metric(&agent, &addresses("pending-programming"), 1);
    bed.release("c1");
    agent.kill();
    // What was confirmed is remembered, so a silent wireserver stops no pod.
    drop(wireserver);
    let _agent = bed.start();
    assert_eq!(bed.drain(), ips([5]));
}

#[test]
fn a3_a_late_release_of_an_earlier_sandbox_frees_only_its_own_address() {
    let bed = require!(Bed::new(5..=8));
    let _agent = bed.start();
    // They share their first 8 characters, and so their interface's name.
    let (earlier, later) = (bed.request("3f813b02aa", "web"), bed.request("3f813b02bb", "web"));
    bed.release("3f813b02aa");
    assert_eq!((earlier, later, bed.drain()), (ip(5), ip(6), ips([5, 7, 8])));
}

#[test]
fn endpoint_records_are_kept_as_cns_keeps_them() {
    let bed = require!(Bed::new(5..=8)).managing_endpoints();
    let agent = bed.start();
    bed.request("c1", "web");
    let update = json!({"eth0": {"NICType": "InfraNIC", "HostVethName": "azv1"}});
    assert_eq!(
        bed.call("PATCH", "/network/endpoints/c1", &update).unwrap()["ReturnCode"],
        0
    );
    agent.kill();

    let _agent = bed.start();
    assert_eq!(bed.request("c1", "web"), ip(5));
    let record = json!({"PodName": "web", "PodNamespace": "shop", "IfnameToIPMap": {"eth0":
        {"IPv4": [{"IP": ip(5), "Mask": "//8AAA=="}], "NICType": "InfraNIC", "HostVethName": "azv1"}}});
    assert_eq!(
        bed.read("azure/azure-endpoints.json"),
        json!({"Endpoints": {"c1": record}})
    );
    assert_eq!(
        bed.call("GET", "/network/endpoints/c1", &Value::Null).unwrap()["endpointInfo"],
        record
    );
    bed.release("c1");
    assert_eq!(
        bed.call("GET", "/network/endpoints/c1", &Value::Null).unwrap()["response"]["ReturnCode"],
        14
    );
    assert_eq!(bed.read("azure/azure-endpoints.json"), json!({"Endpoints": {}}));
}

#[test]
fn outside_an_overlay_azure_vnet_gets_ipv4_last() {
    let mut dual = dynamic_container(1, [5]);
    (dual["primaryIPV6"], dual["subnetAddressSpaceV6"]) = ("2001:db8::4".into(), "2001:db8::/64".into());
    dual["ipAssignments"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "v6", "ip": "2001:db8::5"}));
    let bed = require!(Bed::wired(Wiring::Routed, &[dual]));
    let _agent = bed.start();
    assert_eq!(
        bed.try_request("c1", "web"),
        Some(Ok(vec!["2001:db8::5".into(), ip(5)]))
    );
}
