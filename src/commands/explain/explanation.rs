//! Prints a verdict with its reasons, as JSON or as text.

use std::fmt;

use fairlead_manifests::Snapshot;
use fairlead_model::policy::Direction;
use fairlead_policy_analysis::ClusterView;
use fairlead_policy_analysis::explain::{Outcome, Route, Routes};
use fairlead_policy_engine::{Cluster, Connection, Reason, TrafficPeer, evaluate};
use serde::Serialize;

use super::side::Side;
use crate::text::{BAD, GOOD, paint, plain};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// This is true only if every pair of pods is allowed, in every IP family.
    pub allowed: bool,
    /// Some pairs are allowed, and the one shown is not.
    partly_allowed: bool,
    from: String,
    to: String,
    port: String,
    /// Each step at which a node changes the connection's addresses.
    translations: Vec<String>,
    egress: Side,
    ingress: Side,
    #[serde(skip)]
    heading: String,
    /// The input cannot show whether the destination is a node-local DNS cache, and one would be allowed.
    #[serde(skip)]
    may_be_cache: bool,
}

impl Explanation {
    /// `names` are the client and the server as the user typed them.
    pub fn new(
        snapshot: &Snapshot,
        view: &ClusterView<'_>,
        names: [&str; 2],
        routes: &Routes<'_>,
        outcome: &Outcome<'_>,
    ) -> Self {
        let Outcome {
            route,
            ends,
            partly_allowed,
        } = outcome;
        let side = |direction, connection| {
            Side::new(snapshot, &view.cluster, connection, direction, &ends[direction])
        };
        let server = route.ingress.to;
        let port = port_and_protocol(&route.ingress);
        let port_owner = match server {
            _ if !routes.is_forwarded => "",
            TrafficPeer::Pod(..) => "its pods' ",
            _ => "its endpoints' ",
        };
        Self {
            allowed: outcome.is_allowed(),
            partly_allowed: *partly_allowed,
            may_be_cache: !ends.egress.is_allowed()
                && routes.external_name.is_none()
                && is_allowed_as_cache(&view.cluster, &route.egress),
            heading: format!("{} to {} on {port_owner}port {port}", names[0], names[1]),
            from: describe(route.egress.from),
            to: routes.external_name.map_or_else(|| describe(server), Into::into),
            port,
            translations: translations(routes, route),
            egress: side(Direction::Egress, &route.egress),
            ingress: side(Direction::Ingress, &route.ingress),
        }
    }
}

fn translations(routes: &Routes<'_>, Route { egress, ingress }: &Route<'_>) -> Vec<String> {
    let mut steps = Vec::from_iter(routes.via.iter().map(|via| format!("It goes through {via}.")));
    if egress.from.selectable_pod().is_some() && egress.to.address() != ingress.to.address() {
        let port = port_and_protocol(egress);
        steps.push(format!(
            "The client's policies see {} on port {port}.",
            describe(egress.to)
        ));
    }
    if egress.from.address() != ingress.from.address() {
        steps.push(format!(
            "The server's policies see it come from {}, since externalTrafficPolicy is not Local.",
            describe(ingress.from)
        ));
    }
    steps
}

fn is_allowed_as_cache(cluster: &Cluster<'_>, connection: &Connection<'_>) -> bool {
    let TrafficPeer::Outside(address) = connection.to else {
        return false;
    };
    let to = TrafficPeer::NodeLocal(address);
    let verdict = evaluate(cluster, &Connection { to, ..*connection });
    matches!(verdict.egress, Reason::NodeLocalDns(_))
}

pub fn port_and_protocol(connection: &Connection<'_>) -> String {
    format!(
        "{}/{}",
        connection.port,
        connection.protocol.name().to_lowercase()
    )
}

pub fn describe(peer: TrafficPeer<'_>) -> String {
    match peer {
        TrafficPeer::Pod(pod, None) => pod.name.to_string(),
        TrafficPeer::Pod(pod, Some(address)) => format!("{} ({address})", pod.name),
        TrafficPeer::Node(name, address) => format!("node {name} ({address})"),
        TrafficPeer::NodeLocal(address) => format!("the pod's own node ({address})"),
        TrafficPeer::Outside(address) => address.to_string(),
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match (self.allowed, self.partly_allowed) {
            (true, _) => paint(GOOD, "Allowed"),
            (false, true) => paint(BAD, "Partly denied"),
            (false, false) => paint(BAD, "Denied"),
        };
        writeln!(f, "{verdict}: {}", plain(&self.heading))?;
        if self.partly_allowed {
            writeln!(f, "Some pods or address families are allowed. This one is not.")?;
        }
        for step in &self.translations {
            writeln!(f, "{}", plain(step))?;
        }
        for (heading, peer, side) in [
            ("Egress from", &self.from, &self.egress),
            ("Ingress to", &self.to, &self.ingress),
        ] {
            write!(f, "\n{heading} {}: {side}", plain(peer))?;
        }
        if self.may_be_cache {
            writeln!(
                f,
                "\nIt is allowed if {0} is a Linux node's DNS cache; if so, pass --node-local-dns {0}.",
                self.to
            )?;
        }
        Ok(())
    }
}
