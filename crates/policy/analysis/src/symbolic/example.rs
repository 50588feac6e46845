//! One concrete connection that satisfies a formula, in a form that the reference evaluator can check.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use fairlead_model::address::Family;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;
use fairlead_model::{ObjectName, Uid};

use super::formula::{Model, Value, Variable};
use super::scenario::{End, Scenario};
use crate::classes::address_in;

#[derive(Clone, Debug)]
pub struct Example {
    pub from: ExampleEnd,
    pub to: ExampleEnd,
    /// `None` is a protocol without ports, such as ICMP.
    pub port: Option<(Protocol, u16)>,
    /// The name by which the source finds the destination.
    pub domain_name: Option<String>,
    /// The labels of the destination, if it is a node that the input lacks.
    pub node_labels: Option<Labels>,
}

#[derive(Clone, Debug)]
pub enum ExampleEnd {
    Pod(Box<ExamplePod>),
    Outside(IpAddr),
}

#[derive(Clone, Debug)]
pub struct ExamplePod {
    pub pod: Pod,
    pub is_in_input: bool,
    /// The labels that its namespace needs, if the input has no object for that.
    pub namespace_labels: Labels,
    pub address: Option<IpAddr>,
}

impl<'s> Scenario<'s, '_> {
    pub fn example(&self, model: &Model<'s>) -> Example {
        let port = match model.get(Variable::Port) {
            Value::Port(protocol, port) => Some((*protocol, *port)),
            _ => None,
        };
        let node_labels = model.0.iter().filter_map(|entry| match entry {
            (Variable::NodeLabel(key), Value::Text(value)) => Some((*key, value.as_str())),
            _ => None,
        });
        Example {
            domain_name: match model.get(Variable::DomainName) {
                Value::Text(name) => Some(name.clone()),
                _ => None,
            },
            node_labels: (*model.get(Variable::IsNewNode) == Value::Set).then(|| node_labels.collect()),
            from: self.example_end(Direction::Egress, model, None),
            to: self.example_end(Direction::Ingress, model, port),
            port,
        }
    }

    fn example_end(&self, end: Direction, model: &Model<'s>, port: Option<(Protocol, u16)>) -> ExampleEnd {
        let family = match model.get(Variable::IsIpv6) {
            Value::Set => Family::V6,
            _ => Family::V4,
        };
        let address = match (self.ends[end], model.get(Variable::Address(end))) {
            (End::Known(pod), _) => address_in(pod, family),
            (_, Value::Address(address)) => Some(*address),
            _ => None,
        };
        let Some(namespace) = self.ends[end].namespace() else {
            return ExampleEnd::Outside(address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()));
        };
        let mut labels = Vec::new();
        let mut namespace_labels = Vec::new();
        for (variable, value) in &model.0 {
            let Value::Text(value) = value else { continue };
            match *variable {
                Variable::PodLabel(own, key) if own == end => labels.push((key, value.as_str())),
                Variable::NamespaceLabel(own, key) if own == namespace => {
                    namespace_labels.push((key, value.as_str()))
                }
                _ => {}
            }
        }
        let known = self.ends[end].pod();
        let pod = known.cloned().unwrap_or_else(|| {
            let name = format!("example of {}", end.name());
            let named_ports = model.port_names().into_iter().filter_map(|name| {
                let (_, number) = port.filter(|(protocol, _)| *protocol == name.protocol)?;
                Some((name.clone(), number))
            });
            Pod {
                addresses: address.into_iter().collect(),
                named_ports: named_ports.collect(),
                ..Pod::planned(
                    Uid::new(&name),
                    ObjectName::new(namespace, &name),
                    Labels::from_iter(labels),
                )
            }
        });
        ExampleEnd::Pod(Box::new(ExamplePod {
            pod,
            is_in_input: known.is_some(),
            namespace_labels: Labels::from_iter(namespace_labels),
            address,
        }))
    }
}

impl fmt::Display for Example {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> ", self.from)?;
        if let Some(name) = &self.domain_name {
            write!(f, "{name} at ")?;
        }
        match &self.node_labels {
            Some(labels) if *labels == Labels::default() => f.write_str("a new node at ")?,
            Some(labels) => write!(f, "a new node labelled {} at ", list(labels))?,
            None => {}
        }
        write!(f, "{} on ", self.to)?;
        match self.port {
            Some((protocol, port)) => write!(f, "{protocol} {port}"),
            None => f.write_str("ICMP"),
        }
    }
}

impl fmt::Display for ExampleEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ExamplePod {
            pod,
            is_in_input,
            namespace_labels,
            address,
        } = match self {
            Self::Pod(pod) => &**pod,
            Self::Outside(address) => return write!(f, "{address}"),
        };
        let mut details = Vec::new();
        if *is_in_input {
            write!(f, "{}", pod.name)?;
        } else {
            write!(f, "a new pod in {}", pod.name.namespace)?;
            if pod.labels != Labels::default() {
                details.push(format!("labelled {}", list(&pod.labels)));
            }
            details.extend(
                pod.named_ports
                    .iter()
                    .map(|(name, _)| format!("port named {}", name.name)),
            );
        }
        if *namespace_labels != Labels::default() {
            details.push(format!("namespace labelled {}", list(namespace_labels)));
        }
        details.extend(address.map(|address| format!("at {address}")));
        if details.is_empty() {
            return Ok(());
        }
        write!(f, " ({})", details.join("; "))
    }
}

fn list(labels: &Labels) -> String {
    let labels = labels.iter().map(|(key, value)| format!("{key}={value}"));
    labels.collect::<Vec<_>>().join(",")
}
