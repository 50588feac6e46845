//! Modify requests: what each does to an endpoint's policies, or to a network's.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::acl::{self, Acl, Address};
use crate::error::{self, Failure};
use crate::faults::{EmptyUpdate, Quirk};
use crate::node::{CREATED, Endpoint, Network, Node, Policy};
use crate::reply::is_echo;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Request {
    resource_type: String,
    request_type: RequestType,
    settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum RequestType {
    Add,
    Update,
    Remove,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Settings {
    policies: Vec<SentPolicy>,
}

/// The aliases are how a reply in another case spells them; a caller may echo that.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SentPolicy {
    #[serde(rename = "Type", alias = "type")]
    kind: String,
    #[serde(rename = "Settings", alias = "settings")]
    settings: Map<String, Value>,
}

/// A policy from a request. One that echoes a stored policy is that policy, whatever its fields.
struct Resolved {
    policy: Policy,
    is_stored: bool,
}

/// Returns the endpoint as the request leaves it.
pub(crate) fn endpoint(node: &Node, endpoint: &Endpoint, request: &str) -> Result<Endpoint, Failure> {
    if endpoint.remote {
        return Err(Failure::misuse(
            error::ENDPOINT_IS_REMOTE,
            "a remote endpoint takes no policy",
        ));
    }
    let behaviour = &node.behaviour;
    if behaviour.unattached_takes_no_write && endpoint.state == CREATED {
        return Err(Failure::new(
            error::NOT_ATTACHED,
            "set to refuse an unattached endpoint",
        ));
    }
    let (request_type, sent) = parse(request, &endpoint.policies, &behaviour.replies)?;
    let is_exempt = |sent: &Resolved| sent.is_stored || (behaviour.takes_any_acl && sent.policy.is_acl());
    for sent in sent.iter().filter(|sent| !is_exempt(sent)) {
        check_new(&sent.policy)?;
    }
    let sent: Vec<_> = sent.into_iter().map(|sent| sent.policy).collect();

    let mut policies = endpoint.policies.clone();
    match request_type {
        RequestType::Add => {}
        RequestType::Update => {
            match (sent.iter().any(Policy::is_acl), behaviour.update_without_acl) {
                (false, EmptyUpdate::Misuse) => return Err(unproven("an Update with no ACL")),
                (false, EmptyUpdate::Ignored) => return Ok(endpoint.clone()),
                (false, EmptyUpdate::ClearsAcls) | (true, _) => {}
            }
            policies.retain(|old| match (old.is_acl(), sent.contains(old)) {
                (true, _) => behaviour.update_appends,
                (false, true) => behaviour.update_repeats_other_types,
                (false, false) => !behaviour.update_replaces_all_types,
            });
        }
        RequestType::Remove => return Err(unproven("a Remove on an endpoint")),
    }
    policies.extend(sent);
    let endpoint = Endpoint {
        policies,
        ..endpoint.clone()
    };
    if !behaviour.takes_any_acl {
        check_acls(node, &endpoint)?;
    }
    Ok(endpoint)
}

/// Returns the network as the request leaves it. Its policies are taken in order, all or nothing.
pub(crate) fn network(node: &Node, network: &Network, request: &str) -> Result<Network, Failure> {
    let (request_type, sent) = parse(request, &network.policies, &node.behaviour.replies)?;
    let mut network = network.clone();
    for Resolved { policy, is_stored } in sent {
        if policy.kind != "SetPolicy" {
            return Err(Failure::misuse(
                error::INVALID_POLICY_TYPE,
                format!("{} on a network", policy.kind),
            ));
        }
        let id = policy.text("Id");
        match (request_type, has_set(&network, id)) {
            (RequestType::Add, false) => network.policies.push(policy),
            (RequestType::Add, true) => return Err(Failure::new(error::POLICY_EXISTS, id)),
            (RequestType::Update, _) => return Err(unproven("an Update on a network")),
            (RequestType::Remove, false) => return Err(Failure::new(error::POLICY_NOT_FOUND, id)),
            (RequestType::Remove, true) if !is_stored => {
                return Err(unproven("a Remove that is no full echo"));
            }
            (RequestType::Remove, true) if is_referenced(node, &network, id) => {
                return Err(Failure::new(error::STILL_REFERENCED, id));
            }
            (RequestType::Remove, true) => network.policies.retain(|stored| *stored != policy),
        }
    }
    Ok(network)
}

fn parse(text: &str, stored: &[Policy], quirks: &[Quirk]) -> Result<(RequestType, Vec<Resolved>), Failure> {
    let request: Request = serde_json::from_str(text)
        .map_err(|cause| Failure::misuse(error::INVALID_JSON, format!("request: {cause}")))?;
    if request.resource_type != "Policy" {
        return Err(unproven(&format!("ResourceType {}", request.resource_type)));
    }
    let resolve = |SentPolicy { kind, settings }| {
        let sent = Policy { kind, settings };
        match stored.iter().find(|stored| is_echo(&sent, stored, quirks)) {
            Some(stored) => Resolved {
                policy: stored.clone(),
                is_stored: true,
            },
            None => Resolved {
                policy: sent,
                is_stored: false,
            },
        }
    };
    Ok((
        request.request_type,
        request.settings.policies.into_iter().map(resolve).collect(),
    ))
}

fn check_new(policy: &Policy) -> Result<(), Failure> {
    if !policy.is_acl() {
        let why = format!("a {} policy that the endpoint does not hold", policy.kind);
        return Err(Failure::misuse(error::INVALID_POLICY_TYPE, why));
    }
    acl::check_new(policy).map_err(|why| Failure::misuse(error::INVALID_POLICY, why.to_string()))
}

fn check_acls(node: &Node, endpoint: &Endpoint) -> Result<(), Failure> {
    let acls = endpoint
        .policies
        .iter()
        .filter(|policy| policy.is_acl())
        .map(Acl::parse);
    let acls: Vec<_> = acls
        .collect::<Result<_, _>>()
        .map_err(|why| Failure::new(error::INVALID_POLICY, why.to_string()))?;
    let network = node.networks.get(&endpoint.network);
    for address in acls.iter().flat_map(Acl::addresses) {
        if let Address::Set(id) = address
            && !network.is_some_and(|network| has_set(network, id))
        {
            return Err(Failure::misuse(
                error::INVALID_POLICY,
                format!("the network has no set {id}"),
            ));
        }
    }
    match node
        .behaviour
        .rejects
        .iter()
        .find(|feature| feature.is_used_by(&acls))
    {
        Some(feature) => Err(Failure::new(
            error::INVALID_POLICY,
            format!("set to reject {feature:?}"),
        )),
        None => Ok(()),
    }
}

fn has_set(network: &Network, id: &str) -> bool {
    network
        .policies
        .iter()
        .any(|policy| policy.kind == "SetPolicy" && policy.text("Id") == id)
}

fn is_referenced(node: &Node, network: &Network, id: &str) -> bool {
    let endpoints = node
        .endpoints
        .values()
        .filter(|endpoint| endpoint.network == network.id);
    let mut policies = endpoints
        .flat_map(|endpoint| &endpoint.policies)
        .chain(&network.policies);
    let lists = ["LocalAddresses", "RemoteAddresses", "Values"];
    policies.any(|policy| lists.iter().any(|key| policy.list(key).any(|item| item == id)))
}

pub(crate) fn unproven(what: &str) -> Failure {
    Failure::misuse(
        error::INVALID_PARAMETER,
        format!("nobody knows what HNS makes of {what}"),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::faults::Feature;
    use crate::fixtures::{ENDPOINT, NETWORK, allow, nat, node, request};
    use crate::node::Entry;

    fn write(node: &Node, request_type: &str, policies: Value) -> Result<Vec<Policy>, Failure> {
        endpoint(node, &node.endpoints[ENDPOINT], &request(request_type, policies))
            .map(|after| after.policies)
    }

    fn port(port: &str) -> Policy {
        allow(json!({"LocalPorts": port}))
    }

    #[test]
    fn update_replaces_every_acl_and_add_appends() {
        let node = node([nat(), port("80")]);
        assert_eq!(
            write(&node, "Update", json!([port("81")])),
            Ok(vec![nat(), port("81")])
        );
        assert_eq!(
            write(&node, "Update", json!([nat(), port("81")])),
            Ok(vec![nat(), port("81")])
        );
        assert_eq!(
            write(&node, "Add", json!([port("80")])),
            Ok(vec![nat(), port("80"), port("80")])
        );
    }

    #[test]
    fn an_update_that_replaces_all_types_drops_whatever_is_left_out() {
        let mut node = node([nat(), port("80")]);
        node.behaviour.update_replaces_all_types = true;
        assert_eq!(write(&node, "Update", json!([port("81")])), Ok(vec![port("81")]));
        assert_eq!(
            write(&node, "Update", json!([nat(), port("81")])),
            Ok(vec![nat(), port("81")])
        );
    }

    #[test]
    fn unproven_requests_are_misuse() {
        let node = node([nat(), port("80")]);
        for (request_type, policies) in [
            ("Update", json!([])),
            ("Update", json!([nat()])),
            ("Remove", json!([port("80")])),
            ("Update", json!([{"Type": "ACL", "Settings": "{}"}])),
            (
                "Update",
                json!([{"Type": "OutBoundNAT", "Settings": {}}, port("80")]),
            ),
            (
                "Update",
                json!([allow(json!({"RemoteAddresses": "azure-npm-1"}))]),
            ),
        ] {
            assert!(
                write(&node, request_type, policies.clone()).unwrap_err().misuse,
                "{policies}"
            );
        }
    }

    #[test]
    fn a_policy_resent_as_read_is_kept_as_stored() {
        let odd = allow(json!({"Id": "theirs", "Novel": true, "RemoteAddresses": "192.0.2.1/32"}));
        let mut node = node([nat(), odd.clone()]);
        node.behaviour.replies = vec![Quirk::OtherCase, Quirk::DefaultsFilled, Quirk::HostPrefixDropped];
        let read = crate::reply::endpoint(&node.endpoints[ENDPOINT], &node.behaviour.replies);
        assert_eq!(
            write(&node, "Update", read["policies"].clone()),
            Ok(vec![nat(), odd])
        );
    }

    #[test]
    fn chosen_features_are_rejected_and_others_are_not() {
        let from = |cidr: &str| allow(json!({"RemoteAddresses": cidr}));
        for (feature, policies) in [
            (Feature::Sctp, json!([allow(json!({"Protocols": "132"}))])),
            (Feature::Ipv6, json!([from("2001:db8::/32")])),
            (Feature::PortRanges, json!([port("80-81")])),
            (
                Feature::Address([192, 0, 2, 9].into()),
                json!([from("198.18.0.0/24,192.0.2.9/32")]),
            ),
            (Feature::MoreAclsThan(2), json!([port("1"), port("2"), port("3")])),
        ] {
            let mut node = node([]);
            assert!(write(&node, "Update", policies.clone()).is_ok());
            node.behaviour.rejects = vec![feature];
            let failure = write(&node, "Update", policies).unwrap_err();
            assert_eq!((failure.code, failure.misuse), (error::INVALID_POLICY, false));
            assert!(write(&node, "Update", json!([port("80,81"), from("192.0.2.0/24")])).is_ok());
        }
    }

    #[test]
    fn a_set_goes_only_after_all_that_refer_to_it() {
        let set = |id: &str, values: &str| Policy::new("SetPolicy", json!({"Id": id, "Values": values}));
        let plain = set("azure-npm-1", "192.0.2.1");
        let nested = set("azure-npm-2", "azure-npm-1");
        let mut node = node([allow(json!({"RemoteAddresses": "azure-npm-2"}))]);
        let policies = vec![plain.clone(), nested.clone()];
        node.apply(&Entry::Network(Network {
            id: NETWORK.into(),
            name: "azure".into(),
            policies,
        }));
        let remove = |node: &Node, sets: Value| {
            let after = network(node, &node.networks[NETWORK], &request("Remove", sets));
            after
                .map(|after| after.policies.len())
                .map_err(|failure| failure.code)
        };

        assert_eq!(remove(&node, json!([nested])), Err(error::STILL_REFERENCED));
        node.endpoints.clear();
        assert_eq!(
            remove(&node, json!([plain, nested])),
            Err(error::STILL_REFERENCED)
        );
        assert_eq!(
            remove(&node, json!([set("azure-npm-2", "")])),
            Err(error::INVALID_PARAMETER)
        );
        assert_eq!(
            remove(&node, json!([set("azure-npm-3", "")])),
            Err(error::POLICY_NOT_FOUND)
        );
        assert_eq!(remove(&node, json!([nested, plain])), Ok(0));
    }
}
