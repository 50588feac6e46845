//! Connections as `matrix` and `diff` print them.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use fairlead_model::inventory::WorkloadName;
use fairlead_policy_analysis::{End, Reach};
use serde::Serialize;

use crate::text;

#[derive(Serialize)]
pub struct Connection<'a> {
    from: TrafficPeer<'a>,
    to: TrafficPeer<'a>,
    ports: BTreeMap<&'static str, Vec<String>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum TrafficPeer<'a> {
    Workload { workload: String, kind: &'a str },
    Outside { cidrs: Vec<String> },
}

pub fn json<'a>(reaches: &[Reach<'a>]) -> Vec<Connection<'a>> {
    let party = |end| match end {
        End::Workload(WorkloadName { name, kind }) => TrafficPeer::Workload {
            workload: name.to_string(),
            kind,
        },
        End::Outside(addresses) => TrafficPeer::Outside {
            cidrs: addresses.cidrs().map(|cidr| cidr.to_string()).collect(),
        },
    };
    let connection = |reach: &Reach<'a>| {
        let ports = reach.ports.iter().map(|(protocol, set)| {
            (
                protocol.name(),
                set.to_string().split(',').map(Into::into).collect(),
            )
        });
        Connection {
            from: party(reach.from),
            to: party(reach.to),
            ports: ports.collect(),
        }
    };
    reaches.iter().map(connection).collect()
}

pub fn label(end: End<'_>) -> String {
    match end {
        End::Workload(WorkloadName { name, kind }) => format!("{name} ({kind})"),
        End::Outside(addresses) => text::addresses(addresses),
    }
}

/// From, to and ports.
pub fn cells(reach: &Reach<'_>) -> [String; 3] {
    let to = if reach.from == reach.to {
        "its own replicas".into()
    } else {
        label(reach.to)
    };
    [label(reach.from), to, reach.ports.to_string()]
}

pub fn table(reaches: &[Reach<'_>]) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["FROM", "TO", "PORTS"]);
    table.add_rows(reaches.iter().map(|reach| cells(reach).map(text::plain)));
    table.trim_fmt()
}
