//! Drafts the policies that admit a namespace's recorded flows and nothing else.

mod addresses;
mod admission;
mod check;
mod clients;
mod drafts;
mod labels;
mod notes;
mod ports;
mod selectors;

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_policy_flows::Flow;

use self::admission::Admission;
pub use self::check::{Checked, NotAllowed};
pub use self::drafts::{Draft, Peer, Rule};
pub use self::notes::Note;
pub use self::ports::PortRange;
pub use self::selectors::PodSelector;
use self::selectors::Selectors;
use super::services::Frontend;
use super::{Destination, Host, Link, Resolver};

pub struct Request<'a> {
    pub namespace: &'a str,
    /// Admits the flows that an enforced policy denied too.
    pub with_denied: bool,
    pub by_domain_name: bool,
}

pub struct Suggestion<'a> {
    pub drafts: Vec<Draft>,
    /// The number of recorded flows that the drafts admit.
    pub admitted: usize,
    /// Each has the reason for which it is not admitted.
    pub left_out: Vec<(&'a Flow, String)>,
    pub notes: Vec<Note>,
    /// The admitted flows, and the DNS queries that they need.
    links: BTreeSet<Link>,
    selectors: BTreeMap<WorkloadName, PodSelector>,
}

/// What every step of a suggestion looks things up in.
struct Context<'a> {
    resolver: &'a Resolver<'a>,
    request: &'a Request<'a>,
    /// The ports of the namespace's Services, by where they lead.
    frontends: BTreeMap<Destination, Vec<Frontend<'a>>>,
}

impl<'a> Suggestion<'a> {
    pub fn new(resolver: &Resolver<'_>, flows: &'a [Flow], request: &Request<'_>) -> Self {
        let context = Context::new(resolver, request);
        let mut chooser = Selectors::new(resolver, flows);
        let admission = Admission::new(&context, &chooser, flows);
        let hosts = admission.links.iter().flat_map(|link| [&link.from, &link.to]);
        let workloads: BTreeSet<_> = hosts.filter_map(Host::workload).collect();
        let selectors = (workloads.into_iter())
            .map(|name| (name.clone(), chooser.of(name)))
            .collect();
        let (drafts, mut notes) = drafts::from_links(&context, &admission.links, &selectors);
        notes.extend(notes::about(&context, &admission, &selectors, &drafts));
        Self {
            drafts,
            admitted: admission.admitted.len(),
            left_out: admission.left_out,
            notes,
            links: admission.links,
            selectors,
        }
    }
}

impl<'a> Context<'a> {
    fn new(resolver: &'a Resolver<'a>, request: &'a Request<'a>) -> Self {
        let mut frontends = BTreeMap::<_, Vec<_>>::new();
        let is_own = |frontend: &Frontend<'_>| &*frontend.service.name.namespace == request.namespace;
        for frontend in resolver.frontends().filter(is_own) {
            for endpoint in resolver.endpoints(frontend.service, frontend.port) {
                frontends.entry(endpoint).or_default().push(frontend);
            }
        }
        Self {
            resolver,
            request,
            frontends,
        }
    }

    /// Returns the host's workload, if that is in the namespace.
    fn own<'h>(&self, host: &'h Host) -> Option<&'h WorkloadName> {
        host.workload_in(self.request.namespace)
    }

    /// Returns the ports of Services that lead where the link does.
    fn frontends_of(&self, link: &Link) -> &[Frontend<'a>] {
        self.frontends.get(&link.destination()).map_or(&[], Vec::as_slice)
    }

    fn is_webhook(&self, Frontend { service, port }: &Frontend<'_>) -> bool {
        let mut webhooks = self.resolver.view.inventory.webhooks.iter();
        webhooks.any(|webhook| webhook.service == service.name && webhook.port == port.number)
    }
}
