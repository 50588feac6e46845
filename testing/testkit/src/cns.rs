//! Stand-ins for what surrounds Azure CNS: its plugins, the wireserver, and the control plane's objects.

mod wireserver;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

pub use self::wireserver::Wireserver;
use crate::http::Client;
use crate::{Netns, Response};

/// Calls the API as `azure-vnet` does, at the default address.
#[derive(Debug)]
pub struct Plugin(Client);

impl Plugin {
    pub fn new(netns: &Netns) -> Self {
        Self(Client::plain(netns))
    }

    /// Sends one request. Returns `None` if no response came.
    pub fn send(&self, method: &str, route: &str, body: &str) -> Option<Response> {
        // Each run of a plugin has a connection of its own.
        self.0
            .send(
                method,
                &format!("http://127.0.0.1:10090{route}"),
                &[("Connection", "close")],
                body,
            )
            .ok()
    }

    pub fn call(&self, method: &str, route: &str, body: &Value) -> Option<Value> {
        let response = self.send(
            method,
            route,
            &if body.is_null() {
                String::new()
            } else {
                body.to_string()
            },
        )?;
        assert_eq!(response.status, 200, "{}", response.body);
        Some(serde_json::from_str(&response.body).expect("a reply in JSON"))
    }

    /// Requests addresses for the pod `shop/NAME`, and returns the whole reply.
    pub fn raw_request(&self, container: &str, pod: &str) -> Option<Value> {
        self.call("POST", "/network/requestipconfigs", &request(container, pod))
    }

    /// Returns the IP addresses, or the API's error message.
    pub fn try_request(&self, container: &str, pod: &str) -> Option<Result<Vec<String>, String>> {
        let reply = self.raw_request(container, pod)?;
        let text = |value: &Value| value.as_str().expect("text").to_owned();
        if reply["response"]["ReturnCode"] != 0 {
            return Some(Err(text(&reply["response"]["Message"])));
        }
        let entries = reply["podIPInfo"].as_array().expect("a list of addresses");
        Some(Ok(entries
            .iter()
            .map(|entry| text(&entry["PodIPConfig"]["IPAddress"]))
            .collect()))
    }

    /// Makes a request that must succeed, and returns the first IP address.
    #[track_caller]
    pub fn request(&self, container: &str, pod: &str) -> String {
        self.try_request(container, pod)
            .expect("an answer")
            .expect("an address")
            .remove(0)
    }

    #[track_caller]
    pub fn request_error(&self, container: &str, pod: &str) -> String {
        self.try_request(container, pod)
            .expect("an answer")
            .expect_err("a refusal")
    }

    /// Requests until one is refused, and returns the addresses.
    pub fn drain(&self) -> BTreeSet<String> {
        let request = |index| {
            self.try_request(&format!("drain{index}"), &format!("drain-{index}"))
                .expect("an answer")
                .ok()
        };
        let all: Vec<_> = (0..300).map_while(request).flatten().collect();
        let distinct = BTreeSet::from_iter(all.clone());
        assert_eq!(distinct.len(), all.len(), "an address was given twice");
        distinct
    }

    /// Returns each allocated IP address with its container, from the agent's memory.
    pub fn owners(&self) -> BTreeMap<String, String> {
        let reply = self
            .call(
                "POST",
                "/debug/ipaddresses",
                &json!({"IPConfigStateFilter": ["Assigned"]}),
            )
            .expect("an answer");
        let owner = |entry: &Value| {
            Some((
                entry["IPAddress"].as_str()?.into(),
                entry["PodInfo"]["PodInfraContainerID"].as_str()?.into(),
            ))
        };
        reply["IPConfigurationStatus"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(owner)
            .collect()
    }

    /// Returns whether the release succeeded, or `None` if no response came.
    pub fn try_release(&self, container: &str) -> Option<bool> {
        Some(self.call("POST", "/network/releaseipconfigs", &request(container, ""))?["ReturnCode"] == 0)
    }

    #[track_caller]
    pub fn release(&self, container: &str) {
        assert_eq!(self.try_release(container), Some(true));
    }
}

pub fn request(container: &str, pod: &str) -> Value {
    let interface = format!("{}-eth0", container.chars().take(8).collect::<String>());
    json!({"desiredIPAddresses": null, "podInterfaceID": interface, "infraContainerID": container, "ifname": "",
        "orchestratorContext": {"podName": pod, "podNamespace": "shop"}})
}

/// Returns a NodeNetworkConfig for the node `n1`, with Azure's usual batch of 16.
pub fn network_config(containers: &[Value]) -> Value {
    json!({"apiVersion": "acn.azure.com/v1alpha", "kind": "NodeNetworkConfig",
        "metadata": {"namespace": "kube-system", "name": "n1"}, "spec": {},
        "status": {"networkContainers": containers, "scaler":
            {"batchSize": 16, "requestThresholdPercent": 50, "releaseThresholdPercent": 150, "maxIPCount": 250}}})
}

/// Returns a network container whose addresses are `198.18.0.N`, named `ip-N`.
pub fn dynamic_container(version: u32, hosts: impl IntoIterator<Item = u8>) -> Value {
    let assignment = |host| json!({"name": format!("ip-{host}"), "ip": format!("198.18.0.{host}")});
    json!({"id": "NC-1", "version": version, "nodeIP": "198.51.100.4", "primaryIP": "198.18.255.4",
        "subnetName": "podnet", "subnetAddressSpace": "198.18.0.0/16", "defaultGateway": "198.18.255.1",
        "ipAssignments": hosts.into_iter().map(assignment).collect::<Vec<_>>()})
}

/// Returns an overlay network container. `block` must be in 198.18.0.0/16 or 2001:db8::/56.
pub fn overlay_container(id: &str, block: &str) -> Value {
    let space = if block.contains(':') {
        "2001:db8::/56"
    } else {
        "198.18.0.0/16"
    };
    json!({"id": id, "assignmentMode": "static", "type": "overlay", "nodeIP": "198.51.100.4",
        "primaryIP": block, "subnetAddressSpace": space})
}
