//! The fail-closed pass: what a filter becomes when some of its rules cannot be enforced as written.
//!
//! Leaving out an Accept can only close traffic, but leaving out a Deny or a Pass can open it. A Pass that
//! matches too much can open traffic too, because it skips the Deny rules after it. So this pass makes
//! only two changes: it removes an Accept, or it puts a Deny in a rule's place that matches all that the
//! rule could. Neither can allow a connection that the full filter denies.

use std::sync::Arc;

use fairlead_model::plan::{Action, Filter, Peers, Rule, Tier};
use fairlead_model::ports::Ports;

/// Why a rule cannot be enforced as written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unenforceable {
    /// The rule names a peer set that may lack members. Its ports and its known peers are right.
    MissingPeers,
    /// The rule could not be read, or the dataplane refused it. No part of it can be relied on.
    Unusable,
}

/// Returns a filter that allows nothing that `filter` would deny if every rule could be enforced.
///
/// | Reason | Accept | Deny or Pass |
/// |---|---|---|
/// | [`Unenforceable::MissingPeers`] | Matches its known peers | Denies every peer on its ports |
/// | [`Unenforceable::Unusable`] | Is removed | Denies everything that reaches it |
///
/// The rule for a named port's unknown numbers has every port of its protocol, so it denies them all.
/// A replacement keeps the rule's origin, and needs no set of addresses.
pub fn fail_closed(filter: &Filter, reason: impl Fn(&Rule) -> Option<Unenforceable>) -> Filter {
    let degrade = |rule: &Arc<Rule>| match (reason(rule), rule.action) {
        (None, _) | (Some(Unenforceable::MissingPeers), Action::Accept) => Some(rule.clone()),
        (Some(Unenforceable::Unusable), Action::Accept) => None,
        (Some(Unenforceable::MissingPeers), Action::Deny | Action::Pass) => {
            Some(deny_every_peer(rule, rule.ports.clone()))
        }
        (Some(Unenforceable::Unusable), Action::Deny | Action::Pass) => {
            Some(deny_every_peer(rule, Ports::Any))
        }
    };
    let tiers = filter.tiers.iter().map(|tier| Tier {
        kind: tier.kind,
        policies: tier.policies.clone(),
        rules: tier.rules.iter().filter_map(degrade).collect(),
    });
    Filter {
        tiers: tiers.collect(),
        otherwise: filter.otherwise,
    }
}

fn deny_every_peer(replaced: &Rule, ports: Ports) -> Arc<Rule> {
    Arc::new(Rule {
        action: Action::Deny,
        peers: Peers::Any,
        ports,
        origin: replaced.origin.clone(),
    })
}
