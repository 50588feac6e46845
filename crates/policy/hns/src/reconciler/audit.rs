//! HNS cannot log what an ACL would deny, so an audit reports the ACLs themselves.

use std::time::Instant;

use fairlead_model::ObjectName;
use uuid::Uuid;

use crate::acl::Acls;

const ACLS_SHOWN: usize = 20;
const MAX_ACL: usize = 300;

/// The ACLs that an audited pod would get, given once for each change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Audited {
    pub pod: ObjectName,
    pub endpoint: Uuid,
    pub count: usize,
    /// Cut short, if there are many or they are long.
    pub acls: String,
}

#[derive(Debug, Default)]
pub(super) struct Audit {
    pod: Option<ObjectName>,
    pub acls: Acls,
    pub last_change: Option<Instant>,
    pub untold: Option<Audited>,
}

impl Audit {
    pub fn record(&mut self, pod: &ObjectName, endpoint: Uuid, acls: &Acls, now: Instant) {
        if self.pod.as_ref() != Some(pod) {
            *self = Self {
                pod: Some(pod.clone()),
                ..Self::default()
            };
        }
        if self.acls != *acls {
            (self.acls, self.last_change) = (acls.clone(), Some(now));
            self.untold = Some(Audited {
                pod: pod.clone(),
                endpoint,
                count: acls.len(),
                acls: summary(acls),
            });
        }
    }
}

fn summary(acls: &Acls) -> String {
    let shortened = |text: String| {
        if text.len() > MAX_ACL {
            format!("{text:.MAX_ACL$}...")
        } else {
            text
        }
    };
    let shown = acls
        .iter()
        .take(ACLS_SHOWN)
        .map(ToString::to_string)
        .map(shortened);
    let rest = (acls.len() > ACLS_SHOWN).then(|| format!("and {} more", acls.len() - ACLS_SHOWN));
    shown.chain(rest).collect::<Vec<_>>().join("; ")
}
