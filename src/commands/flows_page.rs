//! `fairlead flows -o html`: the matrix's page, marked with what a record says of it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fairlead_manifests::Purpose;
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::text::some_of;
use fairlead_policy_flows::Record;

use super::flow_record::{self, Span};
use super::input::{self, ClusterArgs, Sources};
use super::matrix;
use crate::html::{self, Traffic};

const DAY: u64 = 24 * 60 * 60;

/// The policies are those of `files`, or else the cluster's.
pub fn print(record: &Record, files: &[PathBuf], cluster: &ClusterArgs) -> anyhow::Result<()> {
    let namespace = record.filter.namespace.as_deref();
    let sources = Sources {
        cluster: files.is_empty(),
        files: files.to_vec(),
    };
    let snapshot = &input::finish(cluster.read(&sources, Purpose::Analysis, namespace)?.reader)?;
    let view = input::cluster_view(snapshot, Ports::NONE);
    let mut spans = BTreeMap::new();
    for namespace in record.recorded.iter().flat_map(BTreeMap::keys) {
        if let Some(span) = Span::of(record, Some(namespace)) {
            let span = html::Span {
                seconds: span.seconds(),
                text: span.to_string(),
            };
            spans.insert(namespace.clone(), span);
        }
    }
    let mut warnings = Vec::from_iter(
        flow_record::warnings(record, namespace)
            .into_iter()
            .map(|gap| gap.message),
    );
    let short = some_of(
        spans
            .iter()
            .filter(|(_, span)| span.seconds < DAY)
            .map(|(name, _)| name),
    );
    if !short.is_empty() {
        warnings.push(format!(
            "the record covers less than a day of {short}, so daily and weekly traffic may be missing"
        ));
    }
    warnings.extend(matrix::warnings(snapshot, &view));
    html::print(
        snapshot,
        &view,
        namespace,
        &warnings,
        Some(&Traffic { record, spans }),
    )
}
