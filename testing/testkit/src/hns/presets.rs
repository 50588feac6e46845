//! What others have put on an endpoint before the agent first sees it.

use serde_json::{Value, json};

use super::Policy;

/// Stands in for Azure's wireserver in the rules below.
pub const WIRESERVER: &str = "192.0.2.80";

/// An ACL with no `RuleType`, and whatever `fields` adds.
pub fn acl(action: &str, direction: &str, priority: u16, mut fields: Value) -> Policy {
    fields["Action"] = action.into();
    fields["Direction"] = direction.into();
    fields["Priority"] = priority.into();
    Policy::new("ACL", fields)
}

/// The policies of a stock conflist: NAT and a route, and no ACL.
pub fn bare() -> Vec<Policy> {
    vec![
        Policy::new("OutBoundNAT", json!({"Exceptions": ["198.18.0.0/15"]})),
        Policy::new(
            "SDNRoute",
            json!({"DestinationPrefix": "198.19.0.0/24", "NeedEncap": true}),
        ),
    ]
}

/// The policies on AKS: two of the wireserver's ports are blocked, and all else is allowed.
pub fn aks() -> Vec<Policy> {
    let blocks = ["80", "32526"].map(|port| wireserver_block(port, json!({})));
    [bare(), blocks.into(), both_ways("Allow", 65500)].concat()
}

/// The policies on AKS, with the default deny that CNS adds on request.
pub fn default_deny() -> Vec<Policy> {
    [aks(), both_ways("Block", 10000)].concat()
}

/// The policies of Calico's CNI plugin, until a policy agent replaces its Block.
pub fn calico() -> Vec<Policy> {
    [bare(), vec![acl("Block", "In", 65500, json!({}))]].concat()
}

/// Azure NPM's rules for one ingress policy: TCP 8080 from 203.0.113.0/24, TCP 9090 from the outermost
/// of [`npm_sets`], and anything from `node`.
pub fn npm_rules(node: &str) -> Vec<Policy> {
    let rule = |action, priority, mut fields: Value| {
        fields["Id"] = "azure-acl-default-old".into();
        fields["RuleType"] = "Switch".into();
        acl(action, "In", priority, fields)
    };
    vec![
        rule("Allow", 201, json!({"RemoteAddresses": node})),
        rule(
            "Allow",
            222,
            json!({"Protocols": "6", "LocalPorts": "8080", "RemoteAddresses": "203.0.113.0/24"}),
        ),
        rule(
            "Allow",
            222,
            json!({"Protocols": "6", "LocalPorts": "9090", "LocalAddresses": "azure-npm-300"}),
        ),
        rule("Block", 3000, json!({})),
    ]
}

/// What NPM writes on every endpoint of a Calico network, whether or not a policy selects the pod.
pub fn npm_base_rules() -> Vec<Policy> {
    let mut rules = vec![wireserver_block(
        "80",
        json!({"Id": "azure-acl-baseazurewireserver"}),
    )];
    for direction in ["In", "Out"] {
        let id = |layer| format!("azure-acl-baseallow{}{layer}", direction.to_lowercase());
        rules.push(acl(
            "Allow",
            direction,
            65499,
            json!({"Id": id("switch"), "RuleType": "Switch"}),
        ));
        let host = json!({"Id": id("host"), "Action": "Allow", "Direction": direction, "RuleType": "Host"});
        rules.push(Policy::new("ACL", host));
    }
    rules
}

/// NPM's policies on the network: two plain sets, and between them one that nests both.
pub fn npm_sets() -> Vec<Policy> {
    vec![
        set_policy("azure-npm-100", "IPSET", "198.18.2.7"),
        set_policy("azure-npm-300", "NESTEDIPSET", "azure-npm-100,azure-npm-400"),
        set_policy("azure-npm-400", "IPSET", "198.18.2.8,198.18.2.9"),
    ]
}

pub fn set_policy(id: &str, policy_type: &str, values: &str) -> Policy {
    Policy::new(
        "SetPolicy",
        json!({"Id": id, "Name": format!("ns-{id}"), "PolicyType": policy_type, "Values": values}),
    )
}

/// The policies that a CNI configuration adds to each endpoint, in the shape that HNS holds them.
pub fn from_conflist(conflist: &Value) -> Vec<Policy> {
    let plugin = conflist.pointer("/plugins/0").unwrap_or(conflist);
    let arguments = plugin["AdditionalArgs"].as_array().into_iter().flatten();
    let policies = arguments
        .filter(|argument| argument["Name"] == "EndpointPolicy")
        .map(|argument| {
            let mut fields = argument["Value"]
                .as_object()
                .expect("a policy is an object")
                .clone();
            let kind = fields.remove("Type").expect("a policy has a Type");
            // Schema 1 has the settings beside the type.
            let settings = fields.remove("Settings").unwrap_or_else(|| fields.into());
            Policy::new(kind.as_str().expect("a Type is a string"), settings)
        });
    policies.collect()
}

fn wireserver_block(port: &str, mut fields: Value) -> Policy {
    fields["Protocols"] = "6".into();
    fields["RemoteAddresses"] = format!("{WIRESERVER}/32").into();
    fields["RemotePorts"] = port.into();
    fields["RuleType"] = "Switch".into();
    acl("Block", "Out", 200, fields)
}

fn both_ways(action: &str, priority: u16) -> Vec<Policy> {
    ["In", "Out"]
        .map(|direction| acl(action, direction, priority, json!({})))
        .into()
}
