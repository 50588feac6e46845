//! The saved form of the cache. It has types of its own, so that a change to the others cannot alter the file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use fairlead_model::Uid;
use fairlead_model::domain::DomainPattern;
use serde::{Deserialize, Serialize};

use crate::answer::MAX_TTL;
use crate::learned::{Batch, Entry};
use crate::pod::PodState;
use crate::{Cache, Config, Pod};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    /// Seconds since the Unix epoch.
    saved_at: u64,
    /// The key is the pod's UID.
    pods: BTreeMap<String, SavedPod>,
}

impl Saved {
    pub const VERSION: u64 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedPod {
    addresses: Vec<IpAddr>,
    /// Each of the pod's patterns, with what it has learned.
    patterns: BTreeMap<String, Vec<SavedAddress>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedAddress {
    address: IpAddr,
    /// Counting from `saved_at` means that a clock which is set back cannot multiply an address's life.
    seconds_left: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<Arc<str>>,
}

impl Cache {
    /// `now` and `wall_clock` are the same moment.
    pub fn save(&self, now: Instant, wall_clock: SystemTime) -> Saved {
        Saved {
            saved_at: unix_seconds(wall_clock),
            pods: (self.pods.iter())
                .map(|(uid, state)| (uid.as_str().to_owned(), SavedPod::new(state, now)))
                .collect(),
        }
    }

    /// An address whose deadline has passed is kept until [`Cache::expire`], which reports it for deletion.
    pub fn restore(config: Config, saved: Saved, now: Instant, wall_clock: SystemTime) -> Self {
        let elapsed = unix_seconds(wall_clock).saturating_sub(saved.saved_at);
        let mut cache = Self::new(config);
        let longest = MAX_TTL + cache.config.grace;
        let mut pods = BTreeMap::new();
        let mut batches = Vec::new();
        for (uid, saved) in saved.pods {
            let mut pod = Pod {
                addresses: saved.addresses.into_iter().collect(),
                ..Pod::default()
            };
            let mut batch = Batch::default();
            for (pattern, learned) in saved.patterns {
                // A pattern that this version cannot read allows nothing.
                let Ok(pattern) = pattern.parse::<DomainPattern>() else {
                    continue;
                };
                for saved in learned {
                    let left = Duration::from_secs(saved.seconds_left.saturating_sub(elapsed));
                    let entry = Entry {
                        deadline: now + left.min(longest),
                        name: saved.name,
                    };
                    batch.add((pattern.clone(), saved.address), entry);
                }
                pod.patterns.insert(pattern);
            }
            pods.insert(Uid::new(&uid), pod);
            batches.push((Uid::new(&uid), batch));
        }
        cache.set_pods(pods);
        for (uid, batch) in batches {
            cache.insert(&uid, batch);
        }
        cache
    }
}

impl SavedPod {
    fn new(state: &PodState, now: Instant) -> Self {
        let mut patterns: BTreeMap<_, _> = state.pod.patterns.iter().map(|key| (key, Vec::new())).collect();
        for ((pattern, address), entry) in state.learned.iter() {
            let left = entry.deadline.saturating_duration_since(now);
            patterns.entry(pattern).or_default().push(SavedAddress {
                address: *address,
                seconds_left: left.as_secs() + u64::from(left.subsec_nanos() > 0),
                name: entry.name.clone(),
            });
        }
        Self {
            addresses: state.pod.addresses.iter().copied().collect(),
            patterns: (patterns.into_iter())
                .map(|(pattern, learned)| (pattern.to_string(), learned))
                .collect(),
        }
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    (time.duration_since(SystemTime::UNIX_EPOCH)).map_or(0, |since| since.as_secs())
}
