//! What the reviewer of the policies should know about the record and the workloads.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::dns;
use fairlead_model::inventory::WorkloadName;
use fairlead_policy_flows::{Flow, Verdict};

use super::addresses::{Addresses, is_private};
use super::admission::Admission;
use super::drafts::{domain, looked_up_name};
use super::{Context, Draft, PodSelector};
use crate::text::some_of;
use crate::traffic::{Host, Link, Place};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub code: &'static str,
    pub message: String,
}

impl Note {
    pub fn new(code: &'static str, message: String) -> Self {
        Self { code, message }
    }
}

pub(super) fn about(
    context: &Context<'_>,
    admission: &Admission<'_>,
    selectors: &BTreeMap<WorkloadName, PodSelector>,
    drafts: &[Draft],
) -> Vec<Note> {
    let links = &admission.links;
    let mut notes = on_idle_workloads(context, selectors);
    notes.extend(on_unused_services(context, links, selectors));
    notes.extend(on_selectors(context, selectors));
    notes.extend(admission.admitted.iter().copied().filter_map(on_would_deny));
    notes.extend(on_unknown_addresses(context, links));
    notes.extend(on_domain_names(context, links, drafts));
    notes
}

fn on_idle_workloads(context: &Context<'_>, selectors: &BTreeMap<WorkloadName, PodSelector>) -> Vec<Note> {
    let workloads = context.resolver.workloads_in(context.request.namespace);
    let note = |name: &WorkloadName| match &*name.kind {
        "CronJob" => Note::new(
            "cronjob-not-seen",
            format!(
                "{name} has not run while flows were recorded, or made no allowed connection, so its next run may be \
                 cut off; run it once, and suggest again"
            ),
        ),
        _ => Note::new(
            "idle-workload",
            format!("{name} has no flow to admit, so it gets no policy, and the default deny cuts it off"),
        ),
    };
    workloads
        .filter(|name| !selectors.contains_key(*name))
        .map(note)
        .collect()
}

/// Such a port may serve a replica that is yet to come, or a client that happens to share the pod's node.
fn on_unused_services(
    context: &Context<'_>,
    links: &BTreeSet<Link>,
    selectors: &BTreeMap<WorkloadName, PodSelector>,
) -> Vec<Note> {
    let used: BTreeSet<_> = links.iter().map(|link| (&link.to, link.port)).collect();
    let mut unused = BTreeMap::<_, Vec<_>>::new();
    for ((host, port), frontends) in &context.frontends {
        // An idle workload has its own note.
        if let Some(name) = context.own(host).filter(|name| selectors.contains_key(*name))
            && !used.contains(&(host, *port))
        {
            for frontend in frontends {
                let role = if context.is_webhook(frontend) {
                    "webhook's Service"
                } else {
                    "Service"
                };
                unused
                    .entry((name, role, &frontend.service.name))
                    .or_default()
                    .push(port);
            }
        }
    }
    let note = |((name, role, service), ports): (_, Vec<_>)| {
        let message = format!(
            "the {role} {service} leads to {name} on {}, which will be closed, since no flow to admit went there",
            some_of(ports)
        );
        Note::new("unused-service", message)
    };
    unused.into_iter().map(note).collect()
}

fn on_selectors(context: &Context<'_>, selectors: &BTreeMap<WorkloadName, PodSelector>) -> Vec<Note> {
    let note = |(name, selector): (&WorkloadName, &PodSelector)| {
        let absent = context.resolver.absent.get(name);
        let (code, fault) = match (absent, selector.labels.is_empty()) {
            (None, false) => return None,
            (Some(pod), false) if dns::is_server(pod) => return None,
            (None, true) => (
                "no-labels",
                "has no stable label, so future pods may match its selector; give it a label of its own",
            ),
            (Some(_), true) => (
                "whole-namespace",
                "has no known label, so its whole namespace is admitted in its place; add its manifest to the input",
            ),
            (Some(_), false) => (
                "absent-workload",
                "is not in the input, and is admitted by its recorded labels; if it is gone for good, delete its rules",
            ),
        };
        Some(Note::new(code, format!("{name} {fault}")))
    };
    selectors.iter().filter_map(note).collect()
}

fn on_would_deny(flow: &Flow) -> Option<Note> {
    let Flow { from, to, port, .. } = flow;
    let message =
        || format!("{from} -> {to} on {port} is admitted, though the policies of the time did not allow it");
    (flow.verdict != Verdict::Allowed).then(|| Note::new("was-not-allowed", message()))
}

/// Without the pods' CIDRs, nothing tells a pod that is gone from a server next to the cluster.
fn on_unknown_addresses(context: &Context<'_>, links: &BTreeSet<Link>) -> Option<Note> {
    let resolver = context.resolver;
    let mut of_pods = resolver.pods_by_address.keys();
    if !resolver.pod_cidrs.is_empty() && of_pods.all(|address| resolver.pod_cidrs.contains(*address)) {
        return None;
    }
    let addresses = Addresses::new(resolver);
    let unnamed = |host: &Host| match host {
        Host::Address(address, Place::Outside(None)) => Some(*address),
        _ => None,
    };
    let unknown: BTreeSet<_> = (links.iter().flat_map(|link| [&link.from, &link.to]))
        .filter_map(unnamed)
        .filter(|address| is_private(*address) && !addresses.is_api_server(*address))
        .collect();
    let message = format!(
        "the input does not show what has {}; a pod's address will change, and a rule for a Service's allows nothing",
        some_of(&unknown)
    );
    (!unknown.is_empty()).then(|| Note::new("unknown-address", message))
}

fn on_domain_names(context: &Context<'_>, links: &BTreeSet<Link>, drafts: &[Draft]) -> Vec<Note> {
    let mut notes = Vec::new();
    let by_address = links.iter().filter(|link| domain(context, link).is_none());
    let names: BTreeSet<_> = by_address.filter_map(looked_up_name).collect();
    if !names.is_empty() {
        let remedy = if context.request.by_domain_name {
            "Windows nodes cannot allow a name"
        } else {
            "--domain-names allows the names instead"
        };
        let message = format!("the addresses of {} may change; {remedy}", some_of(names));
        notes.push(Note::new("addresses-may-change", message));
    }
    let with_names = drafts.iter().filter(|draft| !draft.domains.is_empty());
    let clients: BTreeSet<_> = with_names.flat_map(|draft| &draft.workloads).collect();
    if !clients.is_empty() {
        let message = "an Admin Accept allows a domain name wherever it points, whatever NetworkPolicy says; a \
                       running pod has to look the name up again first";
        notes.push(Note::new("admin-accept", message.into()));
    }
    let resolvers = links.iter().filter_map(|link| {
        let client = link.from.workload().filter(|name| clients.contains(name))?;
        let is_dns = link.port.port().is_some_and(|(_, number)| number == dns::PORT);
        Some((client, link.to.outside_address().filter(|_| is_dns)?))
    });
    for (client, resolver) in BTreeSet::from_iter(resolvers) {
        let message = format!(
            "{client} asks {resolver} for names, whose answers allow nothing unless it is in --trusted-resolvers"
        );
        notes.push(Note::new("untrusted-resolver", message));
    }
    notes
}
