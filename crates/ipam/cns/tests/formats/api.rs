use fairlead_cns::api::{ApiError, Code, MAX_REQUEST_BYTES, PoolSummary};
use fairlead_model::lease::{AddressState, AddressStatus, Owner};
use fairlead_model::pool_config::PoolConfig;
use serde_json::{Value, json};

use crate::fake::{Api, ID, SHORT, ip_request, lease, sandbox};

const REQUEST: &str = "/network/requestipconfigs";
const RELEASE: &str = "/network/releaseipconfigs";
const REQUEST_ONE: &str = "/network/requestipconfig";
const RELEASE_ONE: &str = "/network/releaseipconfig";

/// As `azure-vnet` sends it.
pub fn request_body() -> Value {
    json!({"desiredIPAddresses": null, "podInterfaceID": SHORT, "infraContainerID": ID, "ifname": "",
           "orchestratorContext": {"podName": "web-0", "podNamespace": "shop"}, "secondaryInterfacesExist": false})
}

fn with(key: &str, value: Value) -> Value {
    let mut body = request_body();
    body[key] = value;
    body
}

#[test]
fn a_request_is_answered_in_azures_shape() {
    let api = Api::new(false);
    let expected = json!({"response": {"ReturnCode": 0, "Message": ""}, "podIPInfo": [{
        "PodIPConfig": {"IPAddress": "198.18.0.17", "PrefixLength": 16},
        "NetworkContainerPrimaryIPConfig": {
            "IPSubnet": {"IPAddress": "198.18.0.4", "PrefixLength": 16},
            "IPSubnetV6": {"IPAddress": "2001:db8::4", "PrefixLength": 64},
            "DNSServers": null, "GatewayIPAddress": "198.18.0.1", "GatewayIPv6Address": ""},
        "HostPrimaryIPInfo": {"Gateway": "192.0.2.1", "PrimaryIP": "192.0.2.4", "Subnet": "192.0.2.0/24"},
        "NICType": "InfraNIC", "MacAddress": "", "SkipDefaultRoutes": false, "Routes": null, "EndpointPolicies": null}]});
    assert_eq!(api.call("POST", REQUEST, &request_body()), expected);
    assert_eq!(api.state().requests, [(ip_request(ID, SHORT), String::new())]);
    assert_eq!(api.state().observed, [[REQUEST, "POST", "Success"]]);
}

#[test]
fn keys_match_in_any_case_and_managed_state_is_keyed_by_container() {
    let api = Api::new(true);
    let body = json!({"PODINTERFACEID": ID, "InfraContainerID": ID, "infraContainerID": null, "Ifname": "eth0", "new": [1],
        "OrchestratorContext": {"PodName": "web-0", "PodNamespace": "shop"}, "DesiredIPAddresses": ["::ffff:198.18.0.17"]});
    api.call("POST", REQUEST, &body);
    api.call("POST", REQUEST, &with("infraContainerID", Value::Null));
    let mut first = ip_request(ID, "");
    first.desired = vec![[198, 18, 0, 17].into()];
    assert_eq!(
        api.state().requests,
        [(first, "eth0".into()), (ip_request("", SHORT), String::new())]
    );
}

#[test]
fn each_entry_has_its_own_familys_subnet_and_every_acl() {
    let api = Api::new(false);
    let config = PoolConfig::of_pod_cidrs(&["2001:db8:1::/80".parse().unwrap()]).unwrap();
    let mut from_pod_cidr = lease("2001:db8:1::2");
    from_pod_cidr.container = config.containers[0].clone();
    api.state().leases = vec![lease("198.18.0.17"), lease("2001:db8::17"), from_pod_cidr];
    api.state().acls = vec![json!({"Action": "Block", "Priority": 2999})];
    let reply = api.call("POST", REQUEST, &request_body());
    let policies =
        json!([{"Type": "EndpointPolicy", "Data": {"Type": "ACL", "Action": "Block", "Priority": 2999}}]);
    for (index, (length, gateway)) in [(16, "198.18.0.1"), (64, ""), (80, "2001:db8:1::1")]
        .into_iter()
        .enumerate()
    {
        let entry = &reply["podIPInfo"][index];
        assert_eq!(
            entry["NetworkContainerPrimaryIPConfig"]["IPSubnet"]["PrefixLength"],
            length
        );
        assert_eq!(
            entry["NetworkContainerPrimaryIPConfig"]["GatewayIPAddress"],
            gateway
        );
        assert_eq!(entry["EndpointPolicies"], policies);
    }
}

#[test]
fn a_bad_request_gets_its_code_and_never_reaches_the_pool() {
    let api = Api::new(false);
    for (body, code, cause) in [
        (
            json!({"podInterfaceID": SHORT}),
            33,
            "orchestratorContext is missing",
        ),
        (
            with("orchestratorContext", json!("e30=")),
            34,
            "orchestratorContext: expected an object",
        ),
        (
            with("orchestratorContext", json!({"podName": 1})),
            34,
            "orchestratorContext.podName: expected a string",
        ),
        (with("podInterfaceID", json!("")), 34, "podInterfaceID is missing"),
        (
            with("desiredIPAddresses", json!(["198.18.0.256"])),
            23,
            "is not an IP address",
        ),
        (
            with("infraContainerID", json!("a".repeat(257))),
            23,
            "256 characters",
        ),
        (with("ifname", json!("eth\n0")), 23, "visible ASCII"),
    ] {
        let reply = api.call("POST", REQUEST, &body);
        assert_eq!(
            (&reply["response"]["ReturnCode"], &reply["podIPInfo"]),
            (&json!(code), &Value::Null)
        );
        assert!(
            reply["response"]["Message"].as_str().unwrap().contains(cause),
            "{reply}"
        );
    }
    for (path, body, status) in [
        (REQUEST, "{".into(), 400),
        (RELEASE, String::new(), 400),
        (RELEASE, r#"{"podInterfaceID": 7}"#.into(), 400),
        (REQUEST, "[".repeat(MAX_REQUEST_BYTES), 400),
        (
            REQUEST,
            with("padding", json!("x".repeat(MAX_REQUEST_BYTES))).to_string(),
            413,
        ),
        ("/network/create", "{}".into(), 404),
    ] {
        assert_eq!(api.send("POST", path, body).status, status);
    }
    assert!(api.state().requests.is_empty());
    assert!(api.state().releases.is_empty());
}

#[test]
fn an_error_or_an_empty_assignment_is_http_200_with_a_code() {
    let api = Api::new(false);
    api.state().leases.clear();
    assert_eq!(
        api.call("POST", REQUEST, &request_body())["response"]["ReturnCode"],
        32
    );
    api.state().error = Some(ApiError::new(Code::AllocationFailed, "full"));
    assert_eq!(
        api.call("POST", REQUEST, &request_body())["response"],
        json!({"ReturnCode": 32, "Message": "full"})
    );
    let answer = api.send("BREW", REQUEST, request_body().to_string());
    assert_eq!(answer.headers["cns_return_code"], "FailedToAllocateIpConfig");
    assert_eq!(
        api.state().observed.last(),
        Some(&[REQUEST, "OTHER", "FailedToAllocateIpConfig"])
    );
}

#[test]
fn a_release_needs_no_context_and_has_its_code_in_both_places() {
    let api = Api::new(false);
    let shaped = |code: u8, message: &str| json!({"ReturnCode": code, "Message": message, "podIPInfo": null, "response": {"ReturnCode": code, "Message": message}});
    assert_eq!(
        api.call("POST", RELEASE, &with("orchestratorContext", Value::Null)),
        shaped(0, "")
    );
    assert_eq!(
        api.call("POST", RELEASE_ONE, &json!({"PodInterfaceID": SHORT})),
        shaped(0, "")
    );
    assert_eq!(
        api.call("POST", RELEASE, &Value::Null),
        shaped(34, "podInterfaceID is missing")
    );
    assert_eq!(api.state().releases, [sandbox(ID, SHORT), sandbox("", SHORT)]);
    api.state().error = Some(ApiError::new(Code::Unexpected, "disk full"));
    assert_eq!(
        api.call("POST", RELEASE, &request_body()),
        shaped(99, "disk full")
    );
}

#[test]
fn the_singular_routes_refuse_before_anything_is_assigned() {
    let api = Api::new(false);
    for (containers, families, code) in [(0, 0, 23), (2, 2, 23), (1, 2, 99)] {
        api.state().pool_summary = PoolSummary { containers, families };
        assert_eq!(
            api.call("POST", REQUEST_ONE, &request_body())["Response"]["ReturnCode"],
            code
        );
        assert_eq!(
            api.call("POST", RELEASE_ONE, &request_body())["ReturnCode"],
            if containers == 1 { 0 } else { 23 }
        );
    }
    assert!(api.state().requests.is_empty());
    let reply = api.call(
        "POST",
        REQUEST_ONE,
        &with("DesiredIPAddress", json!("198.18.0.17")),
    );
    assert_eq!(reply["PodIpInfo"]["PodIPConfig"]["IPAddress"], "198.18.0.17");
    assert_eq!(reply["Response"]["ReturnCode"], 0);
    assert_eq!(api.state().requests[0].0.desired, [lease("198.18.0.17").address]);
}

#[test]
fn the_stateless_plugin_keeps_its_endpoint_with_us() {
    let api = Api::new(true);
    let path = &format!("/network/endpoints/{ID}");
    let code = |method, path, body: Value| api.call(method, path, &body)["ReturnCode"].clone();
    for missing in [path, "/network/endpoints/x", "/network/endpoints/"] {
        assert_eq!(
            api.call("GET", missing, &Value::Null)["response"]["ReturnCode"],
            14
        );
    }
    api.call("POST", REQUEST, &request_body());
    let patch = json!({"eth0": {"NICType": "InfraNIC", "HostVethName": "azv1", "IPv4": null}});
    assert_eq!(code("PATCH", path, patch.clone()), 0);
    assert_eq!(code("PATCH", "/network/endpoints/", patch), 23);
    for bad in [
        json!({"": {"NICType": "InfraNIC"}}),
        json!({"eth0": {}}),
        json!({"eth0": null}),
        json!([]),
    ] {
        assert_eq!(code("PATCH", path, bad), 23);
    }
    assert_eq!(api.send("PATCH", path, "{").status, 400);
    assert_eq!(code("POST", path, Value::Null), 21);
    let expected = json!({"PodName": "web-0", "PodNamespace": "shop", "IfnameToIPMap": {"eth0": {
        "IPv4": [{"IP": "198.18.0.17", "Mask": "//8AAA=="}], "NICType": "InfraNIC", "HostVethName": "azv1"}}});
    assert_eq!(api.call("GET", path, &Value::Null)["endpointInfo"], expected);
    assert_eq!(
        [
            code("DELETE", path, Value::Null),
            code("DELETE", path, Value::Null)
        ],
        [0, 14]
    );
    assert_eq!(
        api.state().observed.last(),
        Some(&["/network/endpoints/", "DELETE", "NotFound"])
    );
    assert_eq!(Api::new(false).call("GET", path, &Value::Null)["ReturnCode"], 99);
}

#[test]
fn the_debug_routes_show_the_pool() {
    let api = Api::new(false);
    let address = lease("198.18.0.17").address;
    let owner = Owner {
        sandbox: sandbox(ID, SHORT),
        pod: ip_request(ID, SHORT).pod,
        addresses: [address].into(),
    };
    let entry = |id: &str, state, owner| AddressStatus {
        id: id.into(),
        address,
        container_id: "nc".into(),
        state,
        owner,
    };
    api.state().address_statuses = vec![
        entry("a", AddressState::Assigned, Some(owner)),
        entry("b", AddressState::Available, None),
    ];
    let assigned = json!({"state": "Assigned", "ID": "a", "IPAddress": "198.18.0.17", "NCID": "nc",
        "LastStateTransition": "0001-01-01T00:00:00Z", "PodInfo": {"podName": "web-0", "podNamespace": "shop",
        "PodInfraContainerID": ID, "PodInterfaceID": SHORT, "Version": 1, "SecondaryInterfaceSet": false}});
    let filtered = api.call(
        "POST",
        "/debug/ipaddresses",
        &json!({"IPConfigStateFilter": ["Assigned", "Other"]}),
    );
    assert_eq!(
        filtered,
        json!({"IPConfigurationStatus": [assigned], "Response": {"ReturnCode": 0, "Message": ""}})
    );
    assert_eq!(
        api.call("GET", "/debug/podcontext", &Value::Null)["PodContext"],
        json!({SHORT: ["a"]})
    );
    let data = &api.call("GET", "/debug/restdata", &Value::Null)["HTTPRestServiceData"];
    assert_eq!(data["PodIPIDByPodInterfaceKey"], json!({SHORT: ["a"]}));
    assert_eq!(data["PodIPConfigState"]["a"], assigned);
    assert_eq!(data["PodIPConfigState"]["b"]["state"], "Available");
}
