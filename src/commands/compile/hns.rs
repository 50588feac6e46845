//! A plan as HNS ACLs.

use std::fmt;

use comfy_table::{Table, presets};
use fairlead_hns::Policy;
use fairlead_model::plan::NodePlan;
use fairlead_model::ports::Ports;
use serde::Serialize;

use super::{Planned, Subject};
use crate::output;

#[derive(Serialize)]
pub struct Compiled {
    node: Option<String>,
    endpoints: Vec<CompiledEndpoint>,
}

#[derive(Serialize)]
struct CompiledEndpoint {
    #[serde(flatten)]
    subject: Subject,
    policies: Vec<Policy>,
}

pub fn compile(planned: &Planned, allow_to_node: &Ports) -> Compiled {
    let NodePlan {
        node_addresses,
        endpoints,
        ..
    } = &planned.plan;
    if node_addresses.is_empty() && endpoints.values().any(|pod| pod.profile.ingress.can_deny()) {
        output::warning(
            "the node's Allow is left out, as its address is unknown; add its Node, or pass --node-ip",
        );
    }
    let endpoints = planned.subjects().map(|(subject, _, pod)| CompiledEndpoint {
        subject,
        policies: fairlead_hns::policies(&fairlead_hns::compile(&planned.plan, &pod.profile, allow_to_node)),
    });
    Compiled {
        node: planned.node.clone(),
        endpoints: endpoints.collect(),
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.endpoints.is_empty() {
            return writeln!(f, "No pod would get rules.");
        }
        writeln!(
            f,
            "{}",
            self.endpoints
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join("\n\n")
        )
    }
}

impl fmt::Display for CompiledEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.subject)?;
        if self.policies.is_empty() {
            return write!(f, "\n not isolated: no ACLs");
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header([
            "Priority",
            "Action",
            "Direction",
            "Protocols",
            "LocalPorts",
            "RemotePorts",
            "RemoteAddresses",
        ]);
        for Policy { settings: acl, .. } in &self.policies {
            let priority = acl.priority.map(|priority| priority.to_string());
            let any = |field: &Option<String>| field.clone().unwrap_or_else(|| "any".into());
            let action = acl.action.to_owned();
            let direction = acl.direction.to_owned();
            let matches = [
                &acl.protocols,
                &acl.local_ports,
                &acl.remote_ports,
                &acl.remote_addresses,
            ]
            .map(any);
            table.add_row([any(&priority), action, direction].into_iter().chain(matches));
        }
        write!(f, "\n{}", table.trim_fmt())
    }
}
