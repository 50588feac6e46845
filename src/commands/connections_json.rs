//! The JSON form of connections, exposure and examples, for `matrix`, `diff` and `test`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Labels;
use fairlead_model::ports::Protocol;
use fairlead_policy_analysis::text::requirements;
use fairlead_policy_analysis::{
    AllowedConnection, Connections, Example, ExampleEnd, Exposure, MatrixPeer, Party, PortTable,
};
use serde::{Serialize, Serializer};

use super::causes::{CauseJson, Locator};

/// The pairs that `keep` accepts. They are written as they are made, since there may be millions.
pub struct PairsJson<'a> {
    pub connections: &'a Connections<'a>,
    pub keep: fn(&AllowedConnection<'_>) -> bool,
}

#[derive(Serialize)]
struct ConnectionJson<'a> {
    from: PeerJson<'a>,
    to: PeerJson<'a>,
    #[serde(flatten)]
    ports: PortsJson,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum PeerJson<'a> {
    Workload {
        workload: String,
        kind: &'a str,
    },
    Namespace {
        namespace: &'a str,
    },
    Outside {
        cidrs: Vec<String>,
    },
    Pods {
        namespace_selector: String,
        pod_selector: String,
    },
    Nodes {
        node_selector: String,
    },
    Domains {
        domain_name: &'a str,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PortsJson {
    ports: BTreeMap<&'static str, Vec<String>>,
    /// Every port of every protocol implies the others, and anything less implies none, unless this says otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    other_protocols: Option<bool>,
}

/// Each of `from` with each of `to`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupJson<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    direction: Option<&'static str>,
    from: Vec<PeerJson<'a>>,
    to: Vec<PeerJson<'a>>,
    #[serde(flatten)]
    ports: PortsJson,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    named_ports: BTreeMap<&'static str, Vec<&'a str>>,
    causes: Vec<CauseJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    example: Option<ExampleJson<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExampleJson<'a> {
    from: ExampleEndJson<'a>,
    to: ExampleEndJson<'a>,
    port: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    domain_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_labels: Option<BTreeMap<&'a str, &'a str>>,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum ExampleEndJson<'a> {
    Pod {
        pod: Option<String>,
        namespace: &'a str,
        labels: BTreeMap<&'a str, &'a str>,
        namespace_labels: BTreeMap<&'a str, &'a str>,
        port_names: Vec<&'a str>,
        address: Option<IpAddr>,
    },
    Outside {
        address: IpAddr,
    },
}

impl Serialize for PairsJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            self.connections
                .pairs()
                .filter(self.keep)
                .map(|connection| ConnectionJson {
                    from: connection.from.into(),
                    to: connection.to.into(),
                    ports: connection.ports.into(),
                }),
        )
    }
}

impl<'a> From<MatrixPeer<'a>> for PeerJson<'a> {
    fn from(end: MatrixPeer<'a>) -> Self {
        match end {
            MatrixPeer::Workload(WorkloadName { name, kind }) => Self::Workload {
                workload: name.to_string(),
                kind,
            },
            MatrixPeer::Namespace(namespace) => Self::Namespace { namespace },
            MatrixPeer::Outside(addresses) => Self::Outside {
                cidrs: addresses.cidrs().map(|cidr| cidr.to_string()).collect(),
            },
        }
    }
}

impl From<&PortTable> for PortsJson {
    fn from(table: &PortTable) -> Self {
        let ports = table.iter().map(|(protocol, set)| {
            (
                protocol.name(),
                set.to_string().split(',').map(Into::into).collect(),
            )
        });
        let implied = Protocol::ALL
            .into_iter()
            .all(|protocol| table.has_all_of(protocol));
        Self {
            ports: ports.collect(),
            other_protocols: Some(table.has_other_protocols()).filter(|actual| *actual != implied),
        }
    }
}

pub fn groups<'a>(connections: &'a Connections<'a>, locator: Locator<'_>) -> Vec<GroupJson<'a>> {
    let members = |ends| {
        connections
            .members(ends)
            .into_iter()
            .map(PeerJson::from)
            .collect()
    };
    let groups = connections.blocks.iter().map(|block| GroupJson {
        direction: None,
        from: members(&block.from),
        to: members(&block.to),
        ports: (&block.ports).into(),
        named_ports: BTreeMap::new(),
        causes: locator.json(&block.causes),
        example: None,
    });
    groups.collect()
}

/// Without a `locator`, the result is the same wherever the policies are written.
pub fn exposure<'a>(entries: &'a [Exposure<'a>], locator: Option<Locator<'_>>) -> Vec<GroupJson<'a>> {
    let peers = |party: &'a Party<'a>| match party {
        Party::Workloads(names) => names
            .iter()
            .map(|name| MatrixPeer::Workload(name).into())
            .collect(),
        Party::Outside(addresses) => vec![MatrixPeer::Outside(addresses).into()],
        Party::Nodes(selector) => vec![PeerJson::Nodes {
            node_selector: requirements(selector.requirements()),
        }],
        Party::Domains(pattern) => vec![PeerJson::Domains {
            domain_name: pattern.as_str(),
        }],
        Party::Pods(query) => vec![PeerJson::Pods {
            namespace_selector: requirements(query.namespaces.requirements()),
            pod_selector: requirements(query.pods.requirements()),
        }],
    };
    let group = |entry: &'a Exposure<'a>| {
        let (from, to) = entry.ends();
        let mut named_ports = BTreeMap::<_, Vec<_>>::new();
        for port in &entry.named_ports {
            named_ports
                .entry(port.protocol.name())
                .or_default()
                .push(&*port.name);
        }
        GroupJson {
            direction: Some(entry.direction.name()),
            from: from.iter().flat_map(peers).collect(),
            to: to.iter().flat_map(peers).collect(),
            ports: (&entry.ports).into(),
            named_ports,
            causes: match locator {
                Some(locator) => locator.json(&entry.causes),
                None => entry.causes.iter().map(CauseJson::from).collect(),
            },
            example: entry.example.as_ref().map(ExampleJson::from),
        }
    };
    entries.iter().map(group).collect()
}

impl<'a> From<&'a Example> for ExampleJson<'a> {
    fn from(example: &'a Example) -> Self {
        let map = |labels: &'a Labels| labels.iter().collect();
        let end = |end: &'a ExampleEnd| match end {
            ExampleEnd::Outside(address) => ExampleEndJson::Outside { address: *address },
            ExampleEnd::Pod(end) => ExampleEndJson::Pod {
                pod: end.is_in_input.then(|| end.pod.name.to_string()),
                namespace: &end.pod.name.namespace,
                labels: map(&end.pod.labels),
                namespace_labels: map(&end.namespace_labels),
                port_names: end.pod.named_ports.iter().map(|(port, _)| &*port.name).collect(),
                address: end.address,
            },
        };
        Self {
            from: end(&example.from),
            to: end(&example.to),
            domain_name: example.domain_name.as_deref(),
            node_labels: example.node_labels.as_ref().map(map),
            port: example
                .port
                .map(|(protocol, port)| format!("{port}/{}", protocol.name().to_lowercase())),
        }
    }
}
