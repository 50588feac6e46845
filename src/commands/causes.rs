//! Finds the file and line of the policy or rule that is responsible for a connection.

use fairlead_manifests::{Location, Snapshot};
use fairlead_policy_analysis::Cause;
use serde::Serialize;

/// Where the causes of some connections are written. Outside a diff, the two snapshots are the same.
#[derive(Clone, Copy)]
pub struct Locator<'a> {
    /// The side that allows the connections.
    pub allowing: &'a Snapshot,
    pub denying: &'a Snapshot,
}

#[derive(Serialize)]
pub struct CauseJson {
    policy: String,
    direction: &'static str,
    rule: Option<String>,
    #[serde(flatten)]
    cluster: Option<ClusterRuleJson>,
    #[serde(flatten)]
    location: Option<LocationJson>,
}

#[derive(Serialize)]
struct ClusterRuleJson {
    tier: String,
    action: String,
}

#[derive(Serialize)]
struct LocationJson {
    file: Option<String>,
    line: Option<u64>,
}

/// It has no location.
impl From<&Cause<'_>> for CauseJson {
    fn from(cause: &Cause<'_>) -> Self {
        Self {
            policy: cause.policy.to_string(),
            direction: cause.direction.name(),
            rule: cause.rule_path(),
            cluster: cause.policy.is_cluster_scoped().then(|| ClusterRuleJson {
                tier: format!("{:?}", cause.tier),
                action: format!("{:?}", cause.action),
            }),
            location: None,
        }
    }
}

impl<'a> Locator<'a> {
    pub fn within(snapshot: &'a Snapshot) -> Self {
        Self {
            allowing: snapshot,
            denying: snapshot,
        }
    }

    pub fn location(self, cause: &Cause<'_>) -> Location {
        let side = if cause.is_denial {
            self.denying
        } else {
            self.allowing
        };
        side.location(cause.policy, cause.rule.map(|rule| (cause.direction, rule)))
    }

    pub fn json(self, causes: &[Cause<'_>]) -> Vec<CauseJson> {
        let json = |cause: &Cause<'_>| {
            let Location { file, line } = self.location(cause);
            let file = file.as_deref().map(String::from);
            CauseJson {
                location: Some(LocationJson { file, line }),
                ..cause.into()
            }
        };
        causes.iter().map(json).collect()
    }
}
