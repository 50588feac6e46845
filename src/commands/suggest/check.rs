//! Reads the YAML back as any manifest is read, so that the check covers what is printed.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use fairlead_manifests::{Purpose, Reader, Snapshot};
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::text::some_of;
use fairlead_policy_analysis::traffic::Resolver;
use fairlead_policy_analysis::traffic::suggest::{Checked, Suggestion};
use fairlead_policy_flows::Flow;

use crate::commands::input;

pub fn check(
    suggestion: &Suggestion<'_>,
    documents: &[String],
    snapshot: &Snapshot,
    now: &Resolver<'_>,
    flows: &[Flow],
    namespace: &str,
) -> anyhow::Result<Checked> {
    let mut reader = Reader::new(Purpose::Analysis, None);
    reader.read_text("the suggestion", &documents.join("---\n"));
    let own = reader.finish().context("the record gives no valid policies")?;
    let faults = own.policies.iter().flat_map(|policy| &policy.faults);
    let faults = some_of(faults.chain(own.cluster_policies.iter().flat_map(|policy| &policy.faults)));
    ensure!(faults.is_empty(), "the record gives no valid policies: {faults}");

    let names = own.policies.iter().map(|policy| &policy.name);
    let names: BTreeSet<_> = names
        .chain(own.cluster_policies.iter().map(|policy| &policy.name))
        .collect();
    let mut applied = snapshot.clone();
    applied.policies.retain(|policy| !names.contains(&policy.name));
    applied.policies.extend_from_slice(&own.policies);
    applied
        .cluster_policies
        .retain(|policy| !names.contains(&policy.name));
    applied.cluster_policies.extend_from_slice(&own.cluster_policies);
    let alone = Snapshot {
        policies: own.policies,
        cluster_policies: own.cluster_policies,
        ..snapshot.clone()
    };
    let views = [&alone, &applied].map(|snapshot| input::quiet_cluster_view(snapshot, Ports::NONE));
    let [alone, applied] = views
        .each_ref()
        .map(|view| Resolver::new(view, &snapshot.nodes, flows).with_unknown_peers(flows, namespace));
    Ok(suggestion.check(now, &alone, &applied)?)
}
