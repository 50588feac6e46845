//! A verdict with its reasons, as JSON and as words.

use std::fmt;

use fairlead_manifests::{Place, Snapshot};
use fairlead_model::ObjectName;
use fairlead_model::policy::{Direction, Origin};
use fairlead_policy_analysis::{Miss, PeerMiss, Scene, nearest_miss};
use fairlead_policy_engine::{Connection, Reason, TrafficPeer, evaluate};
use serde::Serialize;

use super::target::Target;
use crate::text::{self, BAD, GOOD, paint, plain};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// For every pair of pods, in every address family.
    pub allowed: bool,
    /// Some of them are allowed, and the one shown is not.
    partly_allowed: bool,
    from: String,
    to: String,
    port: String,
    egress: Side,
    ingress: Side,
    #[serde(skip)]
    question: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Side {
    allowed: bool,
    reason: &'static str,
    allowed_by: Vec<Source>,
    isolated_by: Vec<Source>,
    nearest_miss: Option<NearMiss>,
    #[serde(skip)]
    summary: &'static str,
}

#[derive(Serialize)]
struct Source {
    policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    file: Option<String>,
    line: Option<u64>,
}

#[derive(Serialize)]
struct NearMiss {
    #[serde(flatten)]
    source: Source,
    message: String,
}

impl Explanation {
    /// Shows a refused connection if there is one, and else one between two different pods.
    pub fn new(
        snapshot: &Snapshot,
        scene: &Scene<'_>,
        asked: [&str; 2],
        to: &Target<'_>,
        connections: &[Connection<'_>],
    ) -> Option<Self> {
        let judged: Vec<_> = connections
            .iter()
            .map(|connection| (connection, evaluate(&scene.cluster, connection)))
            .collect();
        let to_another = || judged.iter().filter(|(connection, _)| !is_to_itself(connection));
        let (connection, verdict) = to_another()
            .min_by_key(|(_, verdict)| verdict.allowed())
            .or(judged.first())?;
        let side = |direction, reason| {
            Side::new(snapshot, direction, reason, || {
                nearest_miss(&scene.cluster, connection, direction)
            })
        };
        let port = service(connection);
        let onward = if matches!(to, Target::Service(..)) {
            "its pods' "
        } else {
            ""
        };
        Some(Self {
            allowed: verdict.allowed(),
            partly_allowed: !verdict.allowed() && to_another().any(|(_, verdict)| verdict.allowed()),
            question: format!("{} to {} on {onward}port {port}", asked[0], asked[1]),
            from: describe(connection.from),
            to: describe(connection.to),
            port,
            egress: side(Direction::Egress, &verdict.egress),
            ingress: side(Direction::Ingress, &verdict.ingress),
        })
    }
}

fn is_to_itself(connection: &Connection<'_>) -> bool {
    matches!((connection.from, connection.to), (TrafficPeer::Pod(from, _), TrafficPeer::Pod(to, _)) if from.uid == to.uid)
}

pub fn service(connection: &Connection<'_>) -> String {
    format!(
        "{}/{}",
        connection.port,
        connection.protocol.name().to_lowercase()
    )
}

pub fn describe(party: TrafficPeer<'_>) -> String {
    match party {
        TrafficPeer::Pod(pod, None) => pod.name.to_string(),
        TrafficPeer::Pod(pod, Some(address)) => format!("{} ({address})", pod.name),
        TrafficPeer::Node(name, address) => format!("node {name} ({address})"),
        TrafficPeer::Outside(address) => address.to_string(),
    }
}

impl Side {
    fn new(
        snapshot: &Snapshot,
        direction: Direction,
        reason: &Reason,
        miss: impl FnOnce() -> Option<(Miss, Origin)>,
    ) -> Self {
        let source = |policy: &ObjectName, rule: Option<usize>| {
            let Place { file, line } = snapshot.place(policy, rule.map(|index| (direction, index)));
            let rule = rule.map(|index| format!("spec.{}[{index}]", direction.name()));
            Source {
                policy: policy.to_string(),
                rule,
                file: file.as_deref().map(Into::into),
                line,
            }
        };
        let (code, summary) = match reason {
            Reason::NotSubject => ("not-subject", "policies apply only to pods on the pod network"),
            Reason::NotIsolated => ("not-isolated", "no policy isolates it in this direction"),
            Reason::SamePod => ("same-pod", "a pod can always reach itself"),
            Reason::OwnNode if direction == Direction::Ingress => {
                ("own-node", "a pod's own node can always reach it")
            }
            Reason::OwnNode => ("own-node", "--allow-to-node covers this port of its own node"),
            Reason::Allowed(_) => ("rule", "a rule matches"),
            Reason::Denied(_) => ("isolated", "it is isolated, and no rule matches"),
        };
        let (allowed_by, isolated_by) = (Vec::new(), Vec::new());
        let mut side = Self {
            allowed: reason.allows(),
            reason: code,
            summary,
            allowed_by,
            isolated_by,
            nearest_miss: None,
        };
        if let Reason::Allowed(origins) = reason {
            side.allowed_by = origins
                .iter()
                .map(|origin| source(&origin.policy, Some(origin.rule)))
                .collect();
        } else if let Reason::Denied(policies) = reason {
            side.isolated_by = policies.iter().map(|policy| source(policy, None)).collect();
            side.nearest_miss = miss().map(|(miss, at)| NearMiss {
                source: source(&at.policy, Some(at.rule)),
                message: words(&miss),
            });
        }
        side
    }
}

fn words(miss: &Miss) -> String {
    match miss {
        Miss::Port { open, undeclared } => {
            let names = text::some_of(
                undeclared
                    .iter()
                    .map(|port| format!("{} ({})", port.name, port.protocol)),
            );
            let named = (!undeclared.is_empty())
                .then(|| format!("the port named {names}, which the destination does not declare"));
            let parts: Vec<_> = (!open.is_empty())
                .then(|| open.to_string())
                .into_iter()
                .chain(named)
                .collect();
            if parts.is_empty() {
                "right peer, but no valid port".into()
            } else {
                format!("right peer, but only {}", parts.join(", and "))
            }
        }
        Miss::Peer(PeerMiss::Labels { namespace, pod, .. }) => {
            let needs = [("the peer pod", pod), ("the peer's namespace", namespace)]
                .into_iter()
                .filter(|(_, failed)| !failed.is_empty());
            let needs: Vec<_> = needs
                .map(|(who, failed)| format!("{who} must match {}", text::requirements(failed)))
                .collect();
            format!("right port, but {}", needs.join(", and "))
        }
        Miss::Peer(PeerMiss::OutsideBlock(block)) => {
            format!("right port, but the peer must be in {}", text::addresses(block))
        }
        Miss::Peer(PeerMiss::NoAddress(block)) => {
            format!(
                "right port, but the peer has no address yet; it will pass if it gets one in {}",
                text::addresses(block)
            )
        }
        Miss::Peer(PeerMiss::NotSelectable) => {
            "right port, but a selector matches only pods on the pod network".into()
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |allowed, yes, no| if allowed { paint(GOOD, yes) } else { paint(BAD, no) };
        let denied = if self.partly_allowed {
            "Partly denied"
        } else {
            "Denied"
        };
        writeln!(
            f,
            "{}: {}",
            verdict(self.allowed, "Allowed", denied),
            plain(&self.question)
        )?;
        if self.partly_allowed {
            writeln!(f, "Some pods or address families are allowed. This one is not.")?;
        }
        for (heading, party, side) in [
            ("Egress from", &self.from, &self.egress),
            ("Ingress to", &self.to, &self.ingress),
        ] {
            writeln!(
                f,
                "\n{heading} {}: {}, as {}",
                plain(party),
                verdict(side.allowed, "allowed", "denied"),
                side.summary
            )?;
            side.allowed_by
                .iter()
                .try_for_each(|source| writeln!(f, "  allowed by    {source}"))?;
            side.isolated_by
                .iter()
                .try_for_each(|source| writeln!(f, "  isolated by   {source}"))?;
            if let Some(NearMiss { source, message }) = &side.nearest_miss {
                writeln!(f, "  nearest miss  {source}\n                {}", plain(message))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&plain(&self.policy))?;
        self.rule.iter().try_for_each(|rule| write!(f, " {rule}"))?;
        let place = Place {
            file: self.file.as_deref().map(Into::into),
            line: self.line,
        };
        self.file
            .iter()
            .try_for_each(|_| write!(f, " ({})", plain(&place)))
    }
}
