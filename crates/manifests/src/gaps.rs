//! Collects what could not be read.

use std::collections::BTreeMap;

use fairlead_model::digest::Digest;
use fairlead_model::inventory::{Gap, Hidden};

#[derive(Default)]
pub(crate) struct Gaps(pub BTreeMap<String, Gap>);

impl Gaps {
    /// Two of one name, as for two clusters, become one that changes when either does.
    pub fn insert(&mut self, name: String, mut gap: Gap) {
        if let Some(earlier) = self.0.get(&name) {
            gap.digest = Digest::of(&format!("{}{}", earlier.digest, gap.digest));
            if gap.hides != earlier.hides {
                gap.hides = Hidden::Anywhere;
            }
        }
        self.0.insert(name, gap);
    }
}
