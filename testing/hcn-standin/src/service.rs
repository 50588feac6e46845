//! One call against the node: its answer, and the change that it makes. No I/O.

use serde_json::Value;

use crate::call::{Call, Object, Verb};
use crate::error::{self, Failure};
use crate::faults::{Effect, effects_on};
use crate::node::{Endpoint, Entry, Node};
use crate::query::Filter;
use crate::{create, modify, reply};

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub reply: Option<Value>,
    pub change: Option<Entry>,
    /// The GUID of the new object.
    pub created: Option<String>,
    pub failure: Option<Failure>,
    /// The HRESULT is success even though there is a failure.
    pub feigns_success: bool,
}

/// Delays and hangs are over by the time that a call gets here.
pub(crate) fn serve(node: &Node, call: &Call) -> Outcome {
    let injected = |code| Some(Failure::new(code, "injected"));
    for effect in effects_on(&node.faults, call) {
        return match effect {
            Effect::Delay(_) | Effect::Hang => continue,
            Effect::Fail(code) => Outcome {
                failure: injected(code),
                ..Outcome::default()
            },
            Effect::FailInRecordOnly(code) => Outcome {
                failure: injected(code),
                feigns_success: true,
                ..Outcome::default()
            },
            Effect::FailAfterActing(code) => Outcome {
                failure: injected(code),
                ..act(node, call)
            },
            Effect::Vanish => Outcome {
                failure: injected(error::ELEMENT_NOT_FOUND),
                change: call.id.clone().map(Entry::EndpointGone),
                ..Outcome::default()
            },
        };
    }
    act(node, call)
}

fn act(node: &Node, call: &Call) -> Outcome {
    let result = match (call.verb, &call.id, call.object) {
        (Verb::Enumerate, _, _) => enumerate(node, call),
        (Verb::Create, _, Object::Network) => create::network(node, &call.input).map(creating),
        (_, None, _) => Err(Failure::misuse(
            error::INVALID_HANDLE,
            "not an open handle of this kind",
        )),
        (Verb::Close, _, _) => Ok(Outcome::default()),
        (Verb::Create, Some(network), _) => create::endpoint(node, network, &call.input).map(creating),
        (_, Some(id), Object::Endpoint) => on_endpoint(node, id, call),
        (_, Some(id), Object::Network) => on_network(node, id, call),
        (_, Some(id), Object::Namespace) => {
            let is_inside = |endpoint: &&Endpoint| endpoint.namespace.as_ref() == Some(id);
            let inside: Vec<_> = node.endpoints.values().filter(is_inside).collect();
            let found = (!inside.is_empty()).then(|| reply::namespace(id, &inside, &node.behaviour.replies));
            read_only(node, found, call)
        }
        (_, Some(id), Object::LoadBalancer) => {
            let found = node.load_balancers.get(id);
            read_only(
                node,
                found.map(|found| reply::load_balancer(found, &node.behaviour.replies)),
                call,
            )
        }
    };
    result.unwrap_or_else(|failure| Outcome {
        failure: Some(failure),
        ..Outcome::default()
    })
}

fn enumerate(node: &Node, call: &Call) -> Result<Outcome, Failure> {
    let filter = Filter::of_query(&call.input, node.behaviour.filters)?;
    let ids: Vec<_> = match call.object {
        Object::Endpoint => node
            .endpoints
            .values()
            .filter(|e| filter.admits_endpoint(e))
            .map(|e| &e.id)
            .collect(),
        Object::Network => node
            .networks
            .values()
            .filter(|n| filter.admits_network(n))
            .map(|n| &n.id)
            .collect(),
        Object::Namespace => node.namespaces().into_iter().collect(),
        Object::LoadBalancer => node.load_balancers.keys().collect(),
    };
    Ok(replying(
        ids.into_iter()
            .map(|id| reply::guid(id, &node.behaviour.replies))
            .collect(),
    ))
}

fn on_endpoint(node: &Node, id: &str, call: &Call) -> Result<Outcome, Failure> {
    let endpoint = node
        .endpoints
        .get(id)
        .ok_or_else(|| Failure::new(error::ENDPOINT_NOT_FOUND, id))?;
    match call.verb {
        Verb::Query => {
            Filter::of_query(&call.input, node.behaviour.filters)?;
            Ok(replying(reply::endpoint(endpoint, &node.behaviour.replies)))
        }
        Verb::Modify => match modify::endpoint(node, endpoint, &call.input) {
            Ok(after) => Ok(changing(Entry::Endpoint(after))),
            Err(failure) if node.behaviour.rejection_clears_acls => Ok(Outcome {
                failure: Some(failure),
                ..changing(Entry::Endpoint(without_acls(endpoint)))
            }),
            Err(failure) => Err(failure),
        },
        Verb::Delete => Ok(changing(Entry::EndpointGone(id.to_owned()))),
        Verb::Enumerate | Verb::Open | Verb::Close | Verb::Create => Ok(Outcome::default()),
    }
}

fn on_network(node: &Node, id: &str, call: &Call) -> Result<Outcome, Failure> {
    let network = node
        .networks
        .get(id)
        .ok_or_else(|| Failure::new(error::NETWORK_NOT_FOUND, id))?;
    match call.verb {
        Verb::Query => {
            Filter::of_query(&call.input, node.behaviour.filters)?;
            Ok(replying(reply::network(
                network,
                &node.layout(id),
                &node.behaviour.replies,
            )))
        }
        Verb::Modify => Ok(changing(Entry::Network(modify::network(
            node,
            network,
            &call.input,
        )?))),
        Verb::Delete => Ok(changing(Entry::NetworkGone(id.to_owned()))),
        Verb::Enumerate | Verb::Open | Verb::Close | Verb::Create => Ok(Outcome::default()),
    }
}

/// Namespaces are the runtime's, and load balancers are kube-proxy's.
fn read_only(node: &Node, found: Option<Value>, call: &Call) -> Result<Outcome, Failure> {
    let found = found.ok_or_else(|| Failure::new(error::ELEMENT_NOT_FOUND, "no such object"))?;
    match call.verb {
        Verb::Open => Ok(Outcome::default()),
        Verb::Query => Filter::of_query(&call.input, node.behaviour.filters).map(|_| replying(found)),
        _ => Err(Failure::misuse(
            error::INVALID_PARAMETER,
            "the object is another program's",
        )),
    }
}

fn without_acls(endpoint: &Endpoint) -> Endpoint {
    let mut endpoint = endpoint.clone();
    endpoint.policies.retain(|policy| !policy.is_acl());
    endpoint
}

fn replying(reply: Value) -> Outcome {
    Outcome {
        reply: Some(reply),
        ..Outcome::default()
    }
}

fn creating((id, change): (String, Entry)) -> Outcome {
    Outcome {
        created: Some(id),
        ..changing(change)
    }
}

fn changing(change: Entry) -> Outcome {
    Outcome {
        change: Some(change),
        ..Outcome::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::faults::{Fault, Feature};
    use crate::fixtures::{ENDPOINT, NETWORK, allow, nat, node, request};

    fn update(node: &Node) -> Outcome {
        let input = request("Update", json!([allow(json!({"LocalPorts": "1-2"}))]));
        serve(
            node,
            &Call {
                verb: Verb::Modify,
                object: Object::Endpoint,
                id: Some(ENDPOINT.into()),
                input,
            },
        )
    }

    #[test]
    fn a_fault_decides_whether_the_call_acts_and_what_it_says() {
        let code = error::DEGRADED;
        for (fault, acts, fails, feigns) in [
            (
                Fault::on(Verb::Modify, ENDPOINT, Effect::Fail(code)),
                false,
                true,
                false,
            ),
            (
                Fault::everywhere(Effect::FailInRecordOnly(code)),
                false,
                true,
                true,
            ),
            (
                Fault::on_all(Verb::Modify, Effect::FailAfterActing(code)),
                true,
                true,
                false,
            ),
            (
                Fault::on(Verb::Query, ENDPOINT, Effect::Fail(code)),
                true,
                false,
                false,
            ),
            (
                Fault::on(Verb::Modify, NETWORK, Effect::Fail(code)),
                true,
                false,
                false,
            ),
        ] {
            let outcome = update(&Node {
                faults: vec![fault.clone()],
                ..node([])
            });
            let seen = (
                outcome.change.is_some(),
                outcome.failure.is_some(),
                outcome.feigns_success,
            );
            assert_eq!(seen, (acts, fails, feigns), "{fault:?}");
        }
    }

    #[test]
    fn a_vanished_endpoint_stays_gone() {
        let mut node = Node {
            faults: vec![Fault::everywhere(Effect::Vanish)],
            ..node([])
        };
        node.apply(&update(&node).change.unwrap());
        node.faults.clear();
        assert_eq!(update(&node).failure.unwrap().code, error::ENDPOINT_NOT_FOUND);
    }

    #[test]
    fn a_rejection_changes_nothing_unless_it_is_set_to_clear() {
        let mut node = node([nat(), allow(json!({}))]);
        node.behaviour.rejects = vec![Feature::PortRanges];
        assert_eq!(update(&node).change, None);
        node.behaviour.rejection_clears_acls = true;
        node.apply(&update(&node).change.unwrap());
        assert_eq!(node.endpoints[ENDPOINT].policies, [nat()]);
    }
}
