//! A stand-in for `azure-vnet` on Windows: it asks for addresses, and makes an endpoint of the reply.

use serde_json::{Value, json};

use super::{AZURE_NETWORK, Endpoint, Hns, Nic, Policy, pod_endpoint, presets};
use crate::Netns;
use crate::cns::Plugin;

/// The fields of hcsshim's type for an ACL, apart from `Priority`.
const ACL_TEXT_FIELDS: [&str; 8] = [
    "Protocols",
    "Action",
    "Direction",
    "LocalAddresses",
    "RemoteAddresses",
    "LocalPorts",
    "RemotePorts",
    "RuleType",
];

pub struct AzureVnet {
    pub api: Plugin,
    /// The policies that the plugin's configuration adds to every endpoint.
    pub configured: Vec<Policy>,
    /// The plugin ignores the reply's ACLs, as versions before v1.6.20 do.
    pub ignores_acls: bool,
    /// The plugin stores its record of each endpoint through the API.
    pub is_stateless: bool,
    hns: Hns,
}

impl AzureVnet {
    pub fn new(netns: &Netns, hns: &Hns) -> Self {
        let api = Plugin::new(netns);
        let configured = presets::aks();
        Self {
            api,
            configured,
            ignores_acls: false,
            is_stateless: false,
            hns: hns.clone(),
        }
    }

    /// Runs an ADD for the pod `shop/NAME`, which must succeed.
    #[track_caller]
    pub fn add(&self, container: &str, pod: &str) -> Nic {
        let reply = self.api.raw_request(container, pod).expect("an answer");
        assert_eq!(reply["response"]["ReturnCode"], 0, "{reply}");
        let entries = reply["podIPInfo"].as_array().expect("a list of addresses");
        let addresses: Vec<_> = entries
            .iter()
            .map(|entry| entry["PodIPConfig"]["IPAddress"].as_str().expect("text"))
            .collect();
        // Each entry's list replaces the one before.
        let handed = entries
            .last()
            .filter(|_| !self.ignores_acls)
            .map(acls_in)
            .unwrap_or_default();
        let nic = self.hns.add(Endpoint {
            name: format!("{container:.8}-eth0"),
            ..pod_endpoint(&addresses, [self.configured.clone(), handed].concat())
        });
        if self.is_stateless {
            self.record(container, &nic.id);
        }
        nic
    }

    /// Sends the PATCH that ends a stateless ADD.
    #[track_caller]
    pub fn record(&self, container: &str, endpoint: &str) {
        let body = json!({"eth0": {"NICType": "InfraNIC", "HnsEndpointID": endpoint, "HnsNetworkID": AZURE_NETWORK}});
        let reply = self
            .api
            .call("PATCH", &format!("/network/endpoints/{container}"), &body);
        assert_eq!(reply.expect("an answer")["ReturnCode"], 0);
    }
}

/// The ACLs that one entry of a reply leads to. It panics where the plugin would fail the ADD.
pub fn acls_in(entry: &Value) -> Vec<Policy> {
    let survives = |key: &String, value: &mut Value| {
        let is_text = ACL_TEXT_FIELDS.contains(&key.as_str());
        let is_priority = key == "Priority";
        assert!(!is_text || value.is_string(), "{key} is {value}");
        assert!(!is_priority || value.as_u64().is_some_and(|number| u16::try_from(number).is_ok()));
        is_text || is_priority
    };
    let acl = |policy: &Value| {
        let mut acl = Policy::new("ACL", policy["Data"].clone());
        acl.settings.retain(survives);
        assert_ne!(acl.text("Action"), "", "{policy} is not recognised as an ACL");
        acl
    };
    let policies = entry["EndpointPolicies"].as_array().into_iter().flatten();
    policies
        .filter(|policy| policy["Type"] == "EndpointPolicy")
        .map(acl)
        .collect()
}
