//! Formats connections for `matrix` and `diff`.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use fairlead_model::inventory::WorkloadName;
use fairlead_policy_analysis::{AllowedConnection, MatrixPeer};
use serde::Serialize;

use crate::text;

#[derive(Serialize)]
pub struct ConnectionJson<'a> {
    from: PeerJson<'a>,
    to: PeerJson<'a>,
    ports: BTreeMap<&'static str, Vec<String>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum PeerJson<'a> {
    Workload { workload: String, kind: &'a str },
    Outside { cidrs: Vec<String> },
}

pub fn json<'a>(connections: &[AllowedConnection<'a>]) -> Vec<ConnectionJson<'a>> {
    let peer = |end| match end {
        MatrixPeer::Workload(WorkloadName { name, kind }) => PeerJson::Workload {
            workload: name.to_string(),
            kind,
        },
        MatrixPeer::Outside(addresses) => PeerJson::Outside {
            cidrs: addresses.cidrs().map(|cidr| cidr.to_string()).collect(),
        },
    };
    let to_json = |connection: &AllowedConnection<'a>| {
        let ports = connection.ports.iter().map(|(protocol, set)| {
            (
                protocol.name(),
                set.to_string().split(',').map(Into::into).collect(),
            )
        });
        ConnectionJson {
            from: peer(connection.from),
            to: peer(connection.to),
            ports: ports.collect(),
        }
    };
    connections.iter().map(to_json).collect()
}

pub fn label(end: MatrixPeer<'_>) -> String {
    match end {
        MatrixPeer::Workload(WorkloadName { name, kind }) => format!("{name} ({kind})"),
        MatrixPeer::Outside(addresses) => text::addresses(addresses),
    }
}

/// Returns the columns FROM, TO and PORTS.
pub fn cells(connection: &AllowedConnection<'_>) -> [String; 3] {
    let to = if connection.from == connection.to {
        "its own replicas".into()
    } else {
        label(connection.to)
    };
    [label(connection.from), to, connection.ports.to_string()]
}

pub fn table(connections: &[AllowedConnection<'_>]) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["FROM", "TO", "PORTS"]);
    table.add_rows(
        connections
            .iter()
            .map(|connection| cells(connection).map(text::plain)),
    );
    table.trim_fmt()
}
