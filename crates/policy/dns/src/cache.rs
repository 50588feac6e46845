//! The learned addresses of every pod of the node, within their budgets.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use fairlead_model::Uid;
use fairlead_model::domain::DomainPattern;

use crate::answer::{Answer, MAX_TTL};
use crate::learned::{Batch, Entry};
use crate::packet::{self, Payload};
use crate::pod::PodState;
use crate::rate_limit::BYTES_PER_ELEMENT;
use crate::{Changes, Config, Element, Pod, Stats};

#[derive(Debug)]
pub struct Cache {
    pub(crate) config: Config,
    pub(crate) pods: BTreeMap<Uid, PodState>,
    owners: BTreeMap<IpAddr, Uid>,
    stats: Stats,
    revision: u64,
}

impl Cache {
    pub fn new(config: Config) -> Self {
        Self {
            config: Config {
                // The cap keeps the arithmetic on deadlines from overflowing.
                grace: config.grace.min(MAX_TTL),
                max_per_pod: config.max_per_pod.min(config.max_per_node),
                ..config
            },
            pods: BTreeMap::new(),
            owners: BTreeMap::new(),
            stats: Stats::default(),
            revision: 0,
        }
    }

    /// Replaces the list of pods. A pod that takes over another's address inherits nothing from it.
    pub fn set_pods(&mut self, pods: BTreeMap<Uid, Pod>) -> Changes {
        if self.pods().eq(&pods) {
            return Changes::default();
        }
        self.revision += 1;
        self.owners = (pods.iter())
            .flat_map(|(uid, pod)| pod.addresses.iter().map(|address| (*address, uid.clone())))
            .collect();

        let mut before = BTreeSet::new();
        for (_, gone) in self.pods.extract_if(.., |uid, _| !pods.contains_key(uid)) {
            before.extend(gone.elements());
        }
        let mut changed = Vec::new();
        for (uid, pod) in pods {
            let state = self.pods.entry(uid.clone()).or_default();
            if state.pod != pod {
                before.extend(state.elements());
                changed.push((uid, state.update(pod)));
            }
        }
        let mut uids = Vec::new();
        for (uid, inherited) in changed {
            before.extend(self.insert(&uid, inherited).delete);
            uids.push(uid);
        }
        let after: BTreeSet<_> = (uids.iter().filter_map(|uid| self.pods.get(uid)))
            .flat_map(PodState::elements)
            .collect();
        Changes {
            delete: before.difference(&after).cloned().collect(),
            add: after.difference(&before).cloned().collect(),
        }
    }

    /// Learns from an IP packet that a trusted resolver sent to a pod. The additions include the elements that
    /// were known already, so that each answer renews them in the dataplane.
    ///
    /// A TCP connection teaches nothing unless all its segments are passed here, from the SYN-ACK on.
    pub fn observe(&mut self, packet: &[u8], now: Instant) -> Changes {
        let Some((destination, payload)) = packet::parse(packet) else {
            return Changes::default();
        };
        let Some((uid, state)) =
            (self.owners.get(&destination)).and_then(|uid| Some((uid.clone(), self.pods.get_mut(uid)?)))
        else {
            return Changes::default();
        };
        let messages = match payload {
            Payload::Udp(message) => vec![Cow::Borrowed(message)],
            Payload::Tcp(segment) => {
                let reassembled = state.streams.push(&segment);
                self.stats.streams_dropped += reassembled.streams_dropped;
                self.stats.untracked_segments += u64::from(reassembled.is_untracked);
                reassembled.messages.into_iter().map(Cow::Owned).collect()
            }
        };
        let mut batch = Batch::default();
        for message in messages {
            if state.rate_limit.is_exceeded(now) {
                self.stats.throttled += 1;
                continue;
            }
            state.rate_limit.charge(message.len() / BYTES_PER_ELEMENT, now);
            let Ok(answer) = Answer::parse(&message) else {
                self.stats.malformed += 1;
                continue;
            };
            self.stats.answers += 1;
            if let Some(answer) = answer {
                state.read(&answer, now + self.config.grace, &mut batch);
            }
        }
        let changes = self.insert(&uid, batch);
        if let Some(state) = self.pods.get_mut(&uid) {
            let written = changes.add.len() + changes.delete.len();
            state.rate_limit.charge(written, now);
        }
        changes
    }

    /// Removes and returns the elements whose deadline has come.
    pub fn expire(&mut self, now: Instant) -> Vec<Element> {
        let mut expired = Vec::new();
        for state in self.pods.values_mut() {
            while state
                .learned
                .earliest_deadline()
                .is_some_and(|deadline| deadline <= now)
                && let Some(key) = state.learned.pop_earliest()
            {
                expired.extend(state.pod.elements_of(&key));
            }
        }
        self.revision += u64::from(!expired.is_empty());
        expired
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        (self
            .pods
            .values()
            .filter_map(|state| state.learned.earliest_deadline()))
        .min()
    }

    /// Takes over the elements that an earlier run left in the dataplane, and returns those to delete. The rest
    /// live for at least the grace period, because a pod may have renewed them while no agent was watching.
    pub fn adopt(&mut self, installed: impl IntoIterator<Item = Element>, now: Instant) -> Vec<Element> {
        let mut delete: BTreeSet<_> = installed.into_iter().collect();
        let mut batches = BTreeMap::<Uid, Batch>::new();
        for element in &delete {
            let key = (element.pattern.clone(), element.address);
            if let Some(uid) = self.owners.get(&element.pod)
                && self.pods.get(uid).is_some_and(|state| state.pod.can_use(&key))
            {
                let entry = Entry {
                    deadline: now + self.config.grace,
                    name: None,
                };
                batches.entry(uid.clone()).or_default().add(key, entry);
            }
        }
        for (uid, batch) in batches {
            delete.extend(self.insert(&uid, batch).delete);
        }
        for element in self.elements() {
            delete.remove(&element);
        }
        delete.into_iter().collect()
    }

    /// Returns all that the dataplane should hold.
    pub fn elements(&self) -> impl Iterator<Item = Element> {
        self.pods.values().flat_map(PodState::elements)
    }

    pub fn contains(&self, element: &Element) -> bool {
        let key = (element.pattern.clone(), element.address);
        element.pod.is_ipv4() == element.address.is_ipv4()
            && (self.state_at(element.pod)).is_some_and(|state| state.learned.get(&key).is_some())
    }

    pub fn pods(&self) -> impl Iterator<Item = (&Uid, &Pod)> {
        self.pods.iter().map(|(uid, state)| (uid, &state.pod))
    }

    /// Returns the name that the pod at `pod` last looked up to get `address`. It is printable ASCII.
    pub fn name_of(&self, pod: IpAddr, address: IpAddr) -> Option<&str> {
        self.state_at(pod)?.name_of(address)
    }

    /// Returns the patterns under which the pod at `pod` has learned `address`.
    pub fn patterns_of(&self, pod: IpAddr, address: IpAddr) -> impl Iterator<Item = &DomainPattern> {
        self.state_at(pod).into_iter().flat_map(move |state| {
            let is_learned =
                move |pattern: &&DomainPattern| state.learned.get(&((*pattern).clone(), address)).is_some();
            state.pod.patterns.iter().filter(is_learned)
        })
    }

    pub fn stats(&self) -> Stats {
        Stats {
            addresses: self.len(),
            ..self.stats
        }
    }

    /// Returns a number that changes whenever the saved form does.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    fn state_at(&self, address: IpAddr) -> Option<&PodState> {
        self.pods.get(self.owners.get(&address)?)
    }

    fn len(&self) -> usize {
        self.pods.values().map(|state| state.learned.len()).sum()
    }

    /// Adds a batch, and evicts other entries to make room. The batch itself is spared, however early its
    /// deadlines, because the pod is about to connect to those addresses.
    pub(crate) fn insert(&mut self, uid: &Uid, Batch(mut batch): Batch) -> Changes {
        let mut changes = Changes::default();
        let Some(state) = self.pods.get_mut(uid).filter(|_| !batch.is_empty()) else {
            return changes;
        };
        self.revision += 1;
        while batch.len() > self.config.max_per_pod
            && let Some((key, _)) = batch.pop_last()
        {
            // One that is held already is counted below, when it is evicted.
            self.stats.evicted += u64::from(state.learned.get(&key).is_none());
        }
        for (key, entry) in &mut batch {
            if let Some(known) = state.learned.remove(key) {
                entry.extend(known);
            }
        }

        for _ in self.config.max_per_pod..state.learned.len() + batch.len() {
            self.evict(uid, &mut changes);
        }
        for _ in self.config.max_per_node..self.len() + batch.len() {
            let largest = (self.pods.iter())
                .filter(|(_, state)| state.learned.len() > 0)
                .max_by_key(|(other, state)| {
                    state.learned.len() + if *other == uid { batch.len() } else { 0 }
                });
            if let Some((largest, _)) = largest {
                self.evict(&largest.clone(), &mut changes);
            }
        }

        if let Some(state) = self.pods.get_mut(uid) {
            for (key, entry) in batch {
                changes.add.extend(state.pod.elements_of(&key));
                state.learned.insert(key, entry);
            }
        }
        changes
    }

    fn evict(&mut self, uid: &Uid, changes: &mut Changes) {
        if let Some(state) = self.pods.get_mut(uid)
            && let Some(key) = state.learned.pop_earliest()
        {
            changes.delete.extend(state.pod.elements_of(&key));
            self.stats.evicted += 1;
        }
    }
}
