//! HNS cannot log what an ACL would deny, so an audit reports the ACLs themselves.

use std::time::Instant;

use fairlead_model::ObjectName;
use uuid::Uuid;

use crate::acl::Acls;

const MAX_ACLS_SHOWN: usize = 20;
const MAX_ACL_LENGTH: usize = 300;

/// The ACLs that an audited pod would get. Each change gives one record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditRecord {
    pub pod: ObjectName,
    pub endpoint: Uuid,
    pub count: usize,
    /// The text is truncated if the ACLs are many or long.
    pub acls: String,
}

#[derive(Debug, Default)]
pub(super) struct Audit {
    pod: Option<ObjectName>,
    pub acls: Acls,
    pub last_change: Option<Instant>,
    pub unreported: Option<AuditRecord>,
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
            self.acls.clone_from(acls);
            self.last_change = Some(now);
            self.unreported = Some(AuditRecord {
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
        if text.len() > MAX_ACL_LENGTH {
            format!("{text:.MAX_ACL_LENGTH$}...")
        } else {
            text
        }
    };
    let shown = acls
        .iter()
        .take(MAX_ACLS_SHOWN)
        .map(ToString::to_string)
        .map(shortened);
    let rest = (acls.len() > MAX_ACLS_SHOWN).then(|| format!("and {} more", acls.len() - MAX_ACLS_SHOWN));
    shown.chain(rest).collect::<Vec<_>>().join("; ")
}
