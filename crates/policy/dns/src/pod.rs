//! All that is kept for one pod.

use std::net::IpAddr;
use std::time::Instant;

use crate::answer::Answer;
use crate::learned::{Batch, Entry, Key, Learned};
use crate::lookups::Lookups;
use crate::rate_limit::RateLimit;
use crate::tcp::Streams;
use crate::{Element, Pod};

#[derive(Debug, Default)]
pub struct PodState {
    pub pod: Pod,
    pub learned: Learned,
    pub lookups: Lookups,
    pub streams: Streams,
    pub rate_limit: RateLimit,
}

impl PodState {
    pub fn elements(&self) -> impl Iterator<Item = Element> {
        self.learned.iter().flat_map(|(key, _)| self.pod.elements_of(key))
    }

    /// Adds to `batch` what the answer allows. Each TTL counts from `start`.
    pub fn read(&mut self, answer: &Answer, start: Instant, batch: &mut Batch) {
        if let Some((question, _)) = answer.names.first() {
            for (address, _) in &answer.addresses {
                self.lookups.record(*address, question);
            }
        }
        for pattern in &self.pod.patterns {
            // A later name depends on fewer CNAMEs, so the last match lives longest.
            let Some((name, chain_ttl)) = answer.names.iter().rfind(|(name, _)| pattern.matches(name)) else {
                continue;
            };
            for (address, ttl) in &answer.addresses {
                if self.pod.has_family_of(*address) {
                    let entry = Entry {
                        deadline: start + *ttl.min(chain_ttl),
                        name: Some(name.clone()),
                    };
                    batch.add((pattern.clone(), *address), entry);
                }
            }
        }
    }

    /// Forgets what `pod` has no use for, and returns what its new patterns inherit. Without that, rewriting a
    /// rule as a wildcard would cut off each client until its cached answer expired.
    pub fn update(&mut self, pod: Pod) -> Batch {
        let mut inherited = Batch::default();
        for pattern in pod.patterns.difference(&self.pod.patterns) {
            for ((_, address), entry) in self.learned.iter() {
                if pod.has_family_of(*address)
                    && entry.name.as_ref().is_some_and(|name| pattern.matches(name))
                {
                    inherited.add((pattern.clone(), *address), entry.clone());
                }
            }
        }
        self.learned.retain(|key| pod.can_use(key));
        self.pod = pod;
        inherited
    }

    pub fn name_of(&self, address: IpAddr) -> Option<&str> {
        self.lookups.name_of(address).or_else(|| {
            (self.pod.patterns.iter())
                .find_map(|pattern| self.learned.get(&(pattern.clone(), address))?.name.as_deref())
        })
    }
}

impl Pod {
    pub(crate) fn can_use(&self, (pattern, address): &Key) -> bool {
        self.patterns.contains(pattern) && self.has_family_of(*address)
    }

    /// The family in which the pod asked does not matter: it connects from its address in the answer's family.
    pub(crate) fn elements_of(&self, (pattern, address): &Key) -> impl Iterator<Item = Element> {
        self.sources_for(*address).map(|pod| Element {
            pod,
            pattern: pattern.clone(),
            address: *address,
        })
    }

    fn has_family_of(&self, address: IpAddr) -> bool {
        self.sources_for(address).next().is_some()
    }

    fn sources_for(&self, address: IpAddr) -> impl Iterator<Item = IpAddr> {
        (self.addresses.iter().copied()).filter(move |own| own.is_ipv4() == address.is_ipv4())
    }
}
