//! Formats connections and exposure as rows for people to read, for `matrix` and `diff`.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use fairlead_model::policy::Direction;
use fairlead_policy_analysis::text::{some_of, workload};
use fairlead_policy_analysis::{Cause, Connections, Example, Exposure, MatrixPeer, Party};

use crate::text;

/// Up to this many connections are listed one by one. More are listed by groups that have the same connections.
const MAX_PAIRS: usize = 200;
const MAX_ROWS: usize = 500;
/// A list that is no longer than this names each workload.
const MAX_NAMED: usize = 4;

pub struct Row<'a> {
    pub from: String,
    pub to: String,
    pub ports: String,
    pub causes: &'a [Cause<'a>],
    pub example: Option<&'a Example>,
}

impl Row<'_> {
    pub fn cells(&self) -> Vec<String> {
        vec![self.from.clone(), self.to.clone(), self.ports.clone()]
    }
}

/// The two kinds of peer in exposure, which are listed apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Peers {
    /// Domain names and node selectors.
    Hosts,
    Pods,
}

impl Peers {
    fn has(self, peer: &Party<'_>) -> bool {
        matches!(peer, Party::Domains(_) | Party::Nodes(_)) == (self == Self::Hosts)
    }

    pub fn entries<'e, 'a>(self, exposure: &'e [Exposure<'a>]) -> impl Iterator<Item = &'e Exposure<'a>> {
        (exposure.iter()).filter(move |entry| entry.peers.iter().any(|peer| self.has(peer)))
    }
}

/// Describes lists of workloads, by their namespaces where that is shorter.
pub struct Names<'a> {
    /// The number of workloads in each namespace.
    sizes: BTreeMap<&'a str, usize>,
}

impl<'a> Names<'a> {
    pub fn of(connections: &Connections<'a>) -> Self {
        Self {
            sizes: sizes(connections.groups.iter().flatten()),
        }
    }

    fn list(&self, members: &[MatrixPeer<'_>]) -> String {
        let sizes = sizes(members.iter());
        let count = members.len();
        let namespaces = some_of(sizes.keys());
        if count <= MAX_NAMED || sizes.is_empty() {
            some_of(members.iter().map(|member| label(*member)))
        } else if sizes == self.sizes {
            format!("all {count} workloads")
        } else if sizes
            .iter()
            .all(|(namespace, size)| self.sizes.get(namespace) == Some(size))
        {
            format!("all {count} workloads in {namespaces}")
        } else {
            format!("{count} workloads in {namespaces}, such as {}", label(members[0]))
        }
    }

    fn parties<'p>(&self, parties: impl IntoIterator<Item = &'p Party<'p>>) -> String {
        let words = |party: &Party<'_>| match party {
            Party::Workloads(names) => self.list(&Vec::from_iter(
                names.iter().map(|name| MatrixPeer::Workload(name)),
            )),
            _ => party.to_string(),
        };
        Vec::from_iter(parties.into_iter().map(words)).join("; ")
    }

    pub fn exposure_rows<'e>(&self, exposure: &'e [Exposure<'e>], kind: Peers) -> Vec<Row<'e>> {
        let row = |entry: &'e Exposure<'e>| {
            let subject = self.parties([&entry.subject]);
            let peers = self.parties(entry.peers.iter().filter(|peer| kind.has(peer)));
            let (from, to) = match entry.direction {
                Direction::Egress => (subject, peers),
                Direction::Ingress => (peers, subject),
            };
            Row {
                from,
                to,
                ports: entry.ports_text(),
                causes: &entry.causes,
                example: entry.example.as_ref(),
            }
        };
        kind.entries(exposure).map(row).collect()
    }

    pub fn rows<'c>(&self, connections: &'c Connections<'c>) -> Vec<Row<'c>> {
        if !is_listed_by_pair(connections) {
            return self.grouped_rows(connections);
        }
        let rows = connections.pairs().map(|connection| Row {
            from: label(connection.from),
            to: match connection.to {
                MatrixPeer::Workload(_) if connection.from == connection.to => "its own replicas".into(),
                to => label(to),
            },
            ports: connection.ports.to_string(),
            causes: connection.causes,
            example: None,
        });
        rows.collect()
    }

    /// The largest groups come first, since a long table is cut short.
    pub fn grouped_rows<'c>(&self, connections: &'c Connections<'c>) -> Vec<Row<'c>> {
        let mut blocks = Vec::from_iter(&connections.blocks);
        blocks.sort_by_cached_key(|block| std::cmp::Reverse(connections.count_of(block)));
        let rows = blocks.into_iter().map(|block| Row {
            from: self.list(&connections.members(&block.from)),
            to: self.list(&connections.members(&block.to)),
            ports: block.ports.to_string(),
            causes: &block.causes,
            example: None,
        });
        rows.collect()
    }
}

fn sizes<'s, 'a: 's>(members: impl Iterator<Item = &'s MatrixPeer<'a>>) -> BTreeMap<&'a str, usize> {
    let mut sizes = BTreeMap::new();
    for member in members {
        if let MatrixPeer::Workload(workload) = *member {
            *sizes.entry(&*workload.name.namespace).or_default() += 1;
        }
    }
    sizes
}

pub fn is_listed_by_pair(connections: &Connections<'_>) -> bool {
    connections.count() <= MAX_PAIRS
}

pub fn label(end: MatrixPeer<'_>) -> String {
    match end {
        MatrixPeer::Workload(name) => workload(name),
        MatrixPeer::Namespace(name) => name.into(),
        MatrixPeer::Outside(addresses) => text::addresses(addresses),
    }
}

/// The columns are FROM, TO, PORTS and then `more`. It ends in a newline.
pub fn table(more: &[&str], rows: impl ExactSizeIterator<Item = Vec<String>>) -> String {
    let left_out = rows.len().saturating_sub(MAX_ROWS);
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["FROM", "TO", "PORTS"].iter().chain(more));
    table.add_rows(
        rows.take(MAX_ROWS)
            .map(|cells| cells.into_iter().map(text::plain)),
    );
    match left_out {
        0 => format!("{}\n", table.trim_fmt()),
        _ => format!(
            "{}\n And {left_out} more; -n narrows the list, and -o json has it all.\n",
            table.trim_fmt()
        ),
    }
}
