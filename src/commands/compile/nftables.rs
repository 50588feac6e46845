//! A plan as the nftables table.

use std::fmt;

use fairlead_model::policy::ByDirection;
use fairlead_model::ports::Ports;
use fairlead_nft::Ruleset;
use serde::Serialize;

use super::{Planned, Subject};

#[derive(Serialize)]
pub struct Compiled {
    node: Option<String>,
    endpoints: Vec<CompiledEndpoint>,
    ruleset: String,
}

#[derive(Serialize)]
struct CompiledEndpoint {
    #[serde(flatten)]
    subject: Subject,
    chains: ByDirection<Option<String>>,
}

pub fn compile(planned: &Planned, allow_to_node: &Ports) -> Compiled {
    // An agent reads the node's addresses from its kernel. Here only those in the plan are known.
    let node_addresses = planned.plan.node_addresses.iter().copied().collect();
    let ruleset = Ruleset::of(&planned.plan, allow_to_node).with_node_addresses(&node_addresses);
    let endpoints = planned.subjects().map(|(subject, uid, _)| CompiledEndpoint {
        subject,
        chains: ByDirection::from_fn(|direction| ruleset.chain_of(uid, direction).map(Into::into)),
    });
    Compiled {
        node: planned.node.clone(),
        endpoints: endpoints.collect(),
        ruleset: ruleset.to_string(),
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.ruleset)
    }
}
