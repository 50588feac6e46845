//! NetworkPolicy. A fault never fails the whole object, which would leave its pods open: it is
//! recorded, and the entry that holds it allows nothing.

use fairlead_model::address::{AddressSet, parse_cidr};
use fairlead_model::labels::Selector;
use fairlead_model::policy::{
    ByDirection, Direction, MAX_ENTRIES, NetworkPolicy, Peer, PodQuery, PolicyRule,
};
use fairlead_model::ports::{PortName, PortSet, Ports, Protocol};
use fairlead_model::{FieldError, ObjectName, Uid};
use serde_json::Value;

use super::field::Field;
use super::selector;

/// Fails only for an object without a name, which no API server sends.
pub fn decode(object: &Value) -> Result<NetworkPolicy, FieldError> {
    let object = Field::root(object);
    let name = super::name_of(&object)?;
    let uid = super::uid_or_name(object.get("metadata")?.get("uid")?.text()?, &name);
    let spec = object.get("spec")?;
    let mut reader = Reader {
        namespace: &name.namespace,
        faults: Vec::new(),
    };

    let isolates = reader.keep(policy_types(&spec)).unwrap_or(ByDirection {
        ingress: true,
        egress: true,
    });
    let pod_selector = reader.keep(spec.get("podSelector").and_then(|field| selector::decode(&field)));
    // Every node reads every policy, so one that all would refuse is not worth its time and memory.
    let is_oversized = count_values(spec.value()) > MAX_ENTRIES;
    let rules = ByDirection::from_fn(|direction| {
        if is_oversized {
            return isolates[direction].then(Vec::new);
        }
        // Rules of an unlisted direction have no effect, but the API server checks them too.
        let rules = reader.rules(&spec, direction);
        isolates[direction].then(|| if pod_selector.is_some() { rules } else { Vec::new() })
    });
    let mut faults = reader.faults;
    faults.dedup();
    Ok(NetworkPolicy {
        name,
        uid,
        pod_selector: pod_selector.unwrap_or_default(),
        rules,
        faults,
        is_oversized,
    })
}

/// Counts the items of the lists and the values of `matchLabels`, at any depth.
fn count_values(value: &Value) -> usize {
    let in_field = |(key, value): (&String, &Value)| match value {
        Value::Object(labels) if key == "matchLabels" => labels.len(),
        _ => count_values(value),
    };
    match value {
        Value::Array(items) => items.iter().map(|item| count_values(item).max(1)).sum(),
        Value::Object(fields) => fields.iter().map(in_field).sum(),
        _ => 0,
    }
}

/// What stands in for a policy of which only the name is known: it isolates its whole namespace.
pub fn unreadable(name: ObjectName, uid: Uid, fault: FieldError) -> NetworkPolicy {
    let rules = ByDirection::from_fn(|_| Some(Vec::new()));
    NetworkPolicy {
        name,
        uid,
        pod_selector: Selector::default(),
        rules,
        faults: vec![fault],
        is_oversized: false,
    }
}

fn policy_types(spec: &Field<'_>) -> Result<ByDirection<bool>, FieldError> {
    let list = spec.get("policyTypes")?;
    let types = list.items()?;
    if types.is_empty() {
        return Ok(ByDirection {
            ingress: true,
            egress: !spec.get("egress")?.items()?.is_empty(),
        });
    }
    if types.len() > 2 {
        return Err(list.error("may have two entries at most"));
    }
    let mut isolates = ByDirection::default();
    for entry in types {
        let direction = entry.parse(|text| match text {
            "Ingress" => Ok(Direction::Ingress),
            "Egress" => Ok(Direction::Egress),
            _ => Err(format!("{text:?} is not Ingress or Egress")),
        })?;
        isolates[direction] = true;
    }
    Ok(isolates)
}

struct Reader<'a> {
    namespace: &'a str,
    faults: Vec<FieldError>,
}

impl Reader<'_> {
    fn keep<T>(&mut self, result: Result<T, FieldError>) -> Option<T> {
        result.map_err(|fault| self.faults.push(fault)).ok()
    }

    fn rules(&mut self, spec: &Field<'_>, direction: Direction) -> Vec<PolicyRule> {
        let (rules_key, peers_key) = match direction {
            Direction::Ingress => ("ingress", "from"),
            Direction::Egress => ("egress", "to"),
        };
        let rules = self
            .keep(spec.get(rules_key).and_then(|list| list.items()))
            .unwrap_or_default();
        let rule = |(index, rule)| {
            let rule = self.rule(index, &rule, peers_key);
            self.keep(rule)
        };
        exact(rules.into_iter().enumerate().filter_map(rule))
    }

    fn rule(&mut self, index: usize, rule: &Field<'_>, peers_key: &str) -> Result<PolicyRule, FieldError> {
        let peers = rule.get(peers_key)?.items()?;
        let ports = rule.get("ports")?.items()?;
        let namespace = self.namespace;
        let mut rule = PolicyRule {
            index,
            peers: (!peers.is_empty())
                .then(|| exact(peers.iter().filter_map(|entry| self.keep(peer(entry, namespace))))),
            ports: if ports.is_empty() { Ports::Any } else { Ports::NONE },
            named_ports: Vec::new(),
        };
        for entry in &ports {
            self.keep(add_port(entry, &mut rule));
        }
        Ok(rule)
    }
}

/// Collects without spare capacity, because most of these lists have one item.
fn exact<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<Box<[T]>>().into()
}

fn peer(peer: &Field<'_>, namespace: &str) -> Result<Peer, FieldError> {
    let block = peer.get("ipBlock")?;
    let pods = peer.get("podSelector")?;
    let namespaces = peer.get("namespaceSelector")?;
    match (block.is_absent(), pods.is_absent() && namespaces.is_absent()) {
        (true, true) => Err(peer.error("needs a podSelector, a namespaceSelector or an ipBlock")),
        (false, false) => Err(peer.error("may not have both an ipBlock and a selector")),
        (false, true) => ip_block(&block).map(Peer::Block),
        (true, false) => {
            let pods: Selector = selector::decode(&pods)?;
            Ok(Peer::Pods(if namespaces.is_absent() {
                PodQuery::in_namespace(namespace, pods)
            } else {
                PodQuery {
                    namespaces: selector::decode(&namespaces)?,
                    pods,
                }
            }))
        }
    }
}

fn ip_block(block: &Field<'_>) -> Result<AddressSet, FieldError> {
    let cidr = block.get("cidr")?.parse(parse_cidr)?;
    let mut addresses = AddressSet::from_iter([cidr]);
    for entry in block.get("except")?.items()? {
        let except = entry.parse(parse_cidr)?;
        if !cidr.contains(&except) || except == cidr {
            return Err(entry.error(format!("{except} must lie inside {cidr}, with a longer prefix")));
        }
        addresses.remove(except);
    }
    Ok(addresses)
}

fn add_port(entry: &Field<'_>, rule: &mut PolicyRule) -> Result<(), FieldError> {
    let protocol = entry.get("protocol")?;
    let port = entry.get("port")?;
    let end = entry.get("endPort")?;
    let protocol = if protocol.is_absent() {
        Protocol::Tcp
    } else {
        protocol.parse(str::parse)?
    };
    if port.value().is_string() {
        let name = port.parse(port_name)?;
        if !end.is_absent() {
            return Err(end.error("cannot follow a named port"));
        }
        rule.named_ports.push(PortName {
            name: name.into(),
            protocol,
        });
        return Ok(());
    }
    let range = match (port_number(&port)?, port_number(&end)?) {
        (None, None) => PortSet::EVERY_PORT,
        (None, Some(_)) => return Err(end.error("needs a port to start from")),
        (Some(first), Some(last)) if last < first => {
            return Err(end.error(format!("{last} is below port {first}")));
        }
        (Some(first), last) => first..=last.unwrap_or(first),
    };
    rule.ports.insert(protocol, range);
    Ok(())
}

pub fn port_number(field: &Field<'_>) -> Result<Option<u16>, FieldError> {
    let check = |number| {
        let port = u16::try_from(number).ok().filter(|port| *port > 0);
        port.ok_or_else(|| field.error(format!("{number} is not a port from 1 to 65535")))
    };
    field.integer()?.map(check).transpose()
}

fn port_name(name: &str) -> Result<&str, String> {
    if name.parse::<u32>().is_ok() {
        return Err(format!(
            "{name:?} is not a port name; write the number without quotes"
        ));
    }
    let is_valid = name.len() <= 15
        && selector::is_dns_label(name)
        && name.bytes().any(|byte| byte.is_ascii_lowercase())
        && !name.contains("--");
    is_valid.then_some(name).ok_or_else(|| {
        format!("{name:?} is not a port name: up to 15 of a-z, 0-9 and single inner hyphens, with a letter")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_policy_past_the_limit_by_itself_keeps_only_whom_it_isolates() {
        let with_rules = |count| {
            let spec =
                json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": vec![json!({}); count]});
            decode(&json!({"metadata": {"name": "large"}, "spec": spec})).unwrap()
        };
        let [largest, oversized] = [MAX_ENTRIES - 1, MAX_ENTRIES].map(with_rules);
        assert!(!largest.is_oversized && oversized.is_oversized);
        assert_eq!(largest.all_rules().count(), MAX_ENTRIES - 1);
        assert_eq!(oversized.pod_selector, largest.pod_selector);
        assert_eq!(
            (oversized.rules.ingress, oversized.rules.egress),
            (Some(Vec::new()), None)
        );
    }
}
