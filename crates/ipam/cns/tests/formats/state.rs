use std::fs;

use fairlead_cns::state::{Endpoints, StateError, Update, vnet_owners};
use fairlead_model::lease::Owner;
use fairlead_testkit::{require, upstream_data};
use serde_json::{Value, json};

use crate::fake::{ID, SHORT, ip_request, lease, sandbox};

pub fn read(bytes: impl AsRef<[u8]>) -> Result<Endpoints, StateError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Endpoints::read(&file).map(Option::unwrap)
}

pub fn update(body: &Value) -> Update {
    Update::parse(body.to_string().as_bytes()).unwrap()
}

pub fn v4(address: &str) -> Value {
    json!([{"IP": address, "Mask": "//8AAA=="}])
}

fn describe(owners: &[Owner]) -> Vec<String> {
    let one =
        |Owner {
             sandbox, addresses, ..
         }: &Owner| { format!("{}|{} {addresses:?}", sandbox.container, sandbox.interface) };
    owners.iter().map(one).collect()
}

pub fn of_cns() -> Value {
    json!({"Later": 1, "Endpoints": {
        "77777777bb": {"PodName": "db-0", "PodNamespace": "shop", "Later": [2], "IfnameToIPMap": {
            "eth0": {"IPv4": v4("198.18.0.5"), "NICType": "InfraNIC", "HnsEndpointID": "e", "Later": {"A": null},
                     "IPv6": [{"IP": "2001:db8::5", "Mask": "//////////8AAAAAAAAAAA=="}]},
            "eth1": {"IPv4": v4("203.0.113.5"), "NICType": "FrontendNIC"}}},
        SHORT: {"PodName": "web-0", "PodNamespace": "shop", "IfnameToIPMap": {"eth0": {"IPv4": v4("198.18.0.6"), "NICType": ""}}}}})
}

#[test]
fn cnss_file_gives_its_owners_and_is_written_back_whole() {
    let endpoints = read(of_cns().to_string()).unwrap();
    assert_eq!(
        describe(&endpoints.owners()),
        [
            "|3f813b02-eth0 {198.18.0.6}",
            "77777777bb| {198.18.0.5, 2001:db8::5}"
        ]
    );
    assert_eq!(endpoints.owners()[0].pod, ip_request(ID, "").pod);
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("new/azure-endpoints.json");
    assert_eq!(Endpoints::read(&path).unwrap(), None);
    Endpoints::default().write(&path).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), r#"{"Endpoints":{}}"#);
    let [draft, other] =
        [".azure-endpoints.json.a1B2c3", "azure-endpoints.json.lock"].map(|name| path.with_file_name(name));
    for path in [&draft, &other] {
        fs::write(path, "").unwrap();
    }
    endpoints.write(&path).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap(),
        of_cns()
    );
    assert_eq!((draft.exists(), other.exists()), (false, true));
}

#[test]
fn a_file_is_read_as_go_reads_it() {
    let addresses = json!([null, {"IP": "", "Mask": null}, {"ip": "::ffff:198.18.0.5", "MASK": "//////////////////8AAA=="}]);
    let file = json!({"endpoints": {"gone": null, "Id": {"ifnametoipmap": {"none": null, "eth0": {"ipv4": addresses}}}}});
    let endpoints = read(file.to_string()).unwrap();
    assert_eq!(describe(&endpoints.owners()), ["Id| {198.18.0.5}"]);
    assert_eq!(
        json!(endpoints.get("Id"))["IfnameToIPMap"]["eth0"],
        json!({"IPv4": v4("198.18.0.5"), "NICType": ""})
    );
}

#[test]
fn damage_is_told_from_a_failure_to_read() {
    let whole = of_cns().to_string();
    for (bytes, cause) in [
        ("", "it is empty"),
        ("\0\0\0\0", "it holds NUL bytes"),
        (&whole[..whole.len() / 2], "it is cut short"),
        (
            &whole.replace("198.18.0.6", "x"),
            r#"Endpoints["3f813b02-eth0"].IfnameToIPMap["eth0"].IPv4[0].IP: "x" is not an IP address"#,
        ),
    ] {
        let error = read(bytes).unwrap_err();
        assert!(error.is_damage() && error.to_string().ends_with(cause), "{error}");
    }
    let dir = tempfile::tempdir().unwrap();
    assert!(!Endpoints::read(&dir).unwrap_err().is_damage());
    assert!(!vnet_owners(&dir).unwrap_err().is_damage());
    let path = dir.path().join("azure-vnet.json");
    assert_eq!(vnet_owners(&path).unwrap(), []);
    for (bytes, damaged) in [
        ("", false),
        ("{}", false),
        ("\0\0", true),
        (r#"{"Network": {"#, true),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(
            vnet_owners(&path).map_err(|error| error.is_damage()),
            if damaged { Err(true) } else { Ok(vec![]) }
        );
    }
}

#[test]
fn an_assignment_can_be_repeated_before_and_after_the_rename() {
    let mut endpoints = Endpoints::default();
    let leases = [lease("198.18.0.17"), lease("2001:db8::17")];
    endpoints.assign(&ip_request(ID, ""), "", &leases);
    for name in ["", "eth0"] {
        let before = endpoints.clone();
        endpoints.assign(&ip_request(ID, ""), "", &leases);
        assert_eq!(endpoints, before);
        assert_eq!(
            endpoints
                .get(ID)
                .unwrap()
                .interfaces
                .into_keys()
                .collect::<Vec<_>>(),
            [name]
        );
        endpoints.update(
            ID,
            update(&json!({"eth0": {"NICType": "InfraNIC", "IPv4": v4("198.18.0.17")}})),
        );
    }
    assert_eq!(
        describe(&endpoints.owners()),
        [format!("{ID}| {{198.18.0.17, 2001:db8::17}}")]
    );
    assert!(!endpoints.release(&sandbox("3f813b02bb", SHORT)));
    assert!(!endpoints.release(&sandbox("", "")));
    assert!(endpoints.release(&sandbox(ID, SHORT)));
    assert_eq!(endpoints, Endpoints::default());
}

#[test]
fn a_record_under_a_short_name_is_found_by_the_containers_id() {
    let mut endpoints = read(of_cns().to_string()).unwrap();
    assert!(endpoints.clone().release(&sandbox(ID, "")) && endpoints.clone().delete(ID));
    endpoints.update(ID, update(&json!({"eth0": {"HostVethName": "azv1"}})));
    assert_eq!(endpoints.get(ID).unwrap().pod_name, "web-0");
    endpoints.assign(&ip_request(ID, ""), "", &[lease("198.18.0.6")]);
    assert_eq!(endpoints.get(SHORT), None);
    assert_eq!(
        endpoints.get(ID).unwrap().interfaces["eth0"].host_veth_name,
        "azv1"
    );
}

#[test]
fn a_patch_that_comes_after_its_release_does_not_outlive_the_next_assignment() {
    let mut endpoints = Endpoints::default();
    let late = update(&json!({"eth0": {"NICType": "InfraNIC", "IPv4": v4("198.18.0.17")}}));
    endpoints.update("old", late.clone());
    assert_eq!(describe(&endpoints.owners()), ["old| {198.18.0.17}"]);
    endpoints.assign(&ip_request("new", ""), "", &[lease("198.18.0.17")]);
    assert_eq!(endpoints.get("old"), None);
    endpoints.update("old", late);
    assert_eq!(describe(&endpoints.owners()), ["new| {198.18.0.17}"]);
}

#[test]
fn two_owners_of_one_address_both_stay() {
    let mut endpoints = Endpoints::default();
    for container in ["one", "two", "one"] {
        let addresses = [lease("198.18.0.17").address].into();
        endpoints.ensure(
            &Owner {
                sandbox: sandbox(container, ""),
                pod: None,
                addresses,
            },
            |_| 16,
        );
    }
    endpoints.assign(&ip_request("one", ""), "", &[lease("198.18.0.17")]);
    assert_eq!(
        describe(&endpoints.owners()),
        ["one| {198.18.0.17}", "two| {198.18.0.17}"]
    );
}

#[test]
fn the_plugins_own_file_migrates() {
    let owners = vnet_owners(require!(upstream_data("cns/state/azure-vnet-test.json"))).unwrap();
    let interfaces: Vec<_> = owners.iter().map(|owner| &owner.sandbox.interface).collect();
    assert_eq!(interfaces, [SHORT, "6e688597-eth0"]);
    let mut endpoints = Endpoints::default();
    for owner in &owners {
        endpoints.ensure(owner, |_| 16);
    }
    assert_eq!(owners[0].sandbox.container.len(), 64);
    let expected = json!({"PodName": "metrics-server-77c8679d7d-6ksdh", "PodNamespace": "kube-system",
                          "IfnameToIPMap": {"eth0": {"IPv4": v4("10.241.0.17"), "NICType": ""}}});
    assert_eq!(
        json!(endpoints)["Endpoints"][&owners[0].sandbox.container],
        expected
    );
}
