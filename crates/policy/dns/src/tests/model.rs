//! Random histories, against a model with no budgets and a dataplane that only applies the changes.

use std::collections::BTreeSet;
use std::time::SystemTime;

use fairlead_model::domain::DomainPattern;
use fairlead_testkit::arbitrary::seeded;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::*;
use crate::Changes;

const UIDS: [&str; 4] = ["a", "b", "c", "d"];
const POD_ADDRESSES: [&str; 4] = [POD, OTHER_POD, "192.0.2.12", POD_V6];
const PATTERNS: [&str; 3] = [API, "*.example.com", "cdn.test"];
const NAMES: [&str; 4] = [API, "www.example.com", "cdn.test", "example.com"];
const ADDRESSES: [&str; 5] = [
    "198.18.0.1",
    "198.18.0.2",
    "198.18.0.3",
    "198.18.0.4",
    "2001:db8:1::1",
];

#[derive(Clone, Debug)]
enum Step {
    SetPods(BTreeMap<Uid, Pod>),
    Answer {
        to: &'static str,
        /// Each name but the last is a CNAME for the next.
        chain: Vec<&'static str>,
        addresses: Vec<&'static str>,
        ttl: u32,
    },
    Wait(u64),
    Restart,
}

fn any_pods() -> impl Strategy<Value = Step> {
    let owners = prop::array::uniform4(0..UIDS.len());
    let patterns = prop::array::uniform4(subsequence(&PATTERNS[..], 0..=3));
    (owners, patterns).prop_map(|(owners, patterns)| {
        let mut pods = BTreeMap::new();
        for (owner, own) in owners.into_iter().zip(POD_ADDRESSES) {
            let entry = pods.entry(Uid::new(UIDS[owner]));
            (entry.or_insert_with(|| pod(&[], &patterns[owner])).addresses).insert(address(own));
        }
        Step::SetPods(pods)
    })
}

fn any_history() -> impl Strategy<Value = Vec<Step>> {
    let chain = subsequence(&NAMES[..], 1..=3).prop_shuffle();
    let answer = (
        select(&POD_ADDRESSES[..]),
        chain,
        subsequence(&ADDRESSES[..], 0..=3),
        0..100u32,
    );
    let step = prop_oneof![
        2 => any_pods(),
        10 => answer.prop_map(|(to, chain, addresses, ttl)| Step::Answer { to, chain, addresses, ttl }),
        3 => (0..70u64).prop_map(Step::Wait),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 1..50)
}

/// The cache, and the elements that its changes leave in a dataplane.
struct Node {
    config: Config,
    cache: Cache,
    installed: BTreeSet<Element>,
    now: u64,
}

impl Node {
    fn new(config: Config) -> Self {
        Self {
            config,
            cache: Cache::new(config),
            installed: BTreeSet::new(),
            now: 0,
        }
    }

    fn apply(&mut self, step: &Step) -> Changes {
        let mut changes = Changes::default();
        match step {
            Step::SetPods(pods) => changes = self.cache.set_pods(pods.clone()),
            Step::Answer {
                to,
                chain,
                addresses,
                ttl,
            } => {
                let aliases = chain.windows(2).map(|pair| (pair[0], *ttl, pair[1]));
                let ends = addresses.iter().map(|end| (chain[chain.len() - 1], *ttl, *end));
                let records: Vec<_> = aliases.chain(ends).collect();
                changes = (self.cache).observe(&udp(to, &message(chain[0], &records)), at(self.now));
            }
            Step::Wait(seconds) => {
                self.now += seconds;
                changes.delete = self.cache.expire(at(self.now));
            }
            Step::Restart => {
                let wall_clock = SystemTime::UNIX_EPOCH + Duration::from_secs(self.now);
                let saved = serde_json::to_string(&self.cache.save(at(self.now), wall_clock)).unwrap();
                let saved = serde_json::from_str(&saved).unwrap();
                self.cache = Cache::restore(self.config, saved, at(self.now), wall_clock);
            }
        }
        assert!(
            changes
                .add
                .iter()
                .all(|element| !changes.delete.contains(element))
        );
        self.installed.retain(|element| !changes.delete.contains(element));
        self.installed.extend(changes.add.iter().cloned());
        assert_eq!(self.installed, self.cache.elements().collect());
        assert!(self.installed.iter().all(|element| self.cache.contains(element)));
        assert!(!changes.delete.iter().any(|element| self.cache.contains(element)));
        changes
    }
}

#[derive(Default)]
struct Model {
    pods: BTreeMap<Uid, Pod>,
    /// The latest deadline that each address was given, and the name that gave it.
    grants: BTreeMap<(Uid, DomainPattern, IpAddr), (u64, &'static str)>,
}

impl Model {
    fn apply(&mut self, step: &Step, now: u64) {
        let mut grants = Vec::new();
        match step {
            Step::SetPods(pods) => {
                for ((uid, _, learned), &(deadline, name)) in self.grants.iter().rev() {
                    let patterns = pods.get(uid).into_iter().flat_map(|pod| &pod.patterns);
                    for new in patterns.filter(|pattern| !self.pods[uid].patterns.contains(pattern)) {
                        grants.push((uid, new, *learned, deadline, name));
                    }
                }
            }
            Step::Answer {
                to,
                chain,
                addresses,
                ttl,
            } => {
                for (uid, pod) in (self.pods.iter()).filter(|(_, pod)| pod.addresses.contains(&address(to))) {
                    for (pattern, name) in pod
                        .patterns
                        .iter()
                        .flat_map(|p| chain.iter().map(move |n| (p, *n)))
                    {
                        let deadline = now + u64::from(*ttl) + 60;
                        grants.extend(
                            addresses
                                .iter()
                                .map(|text| (uid, pattern, address(text), deadline, name)),
                        );
                    }
                }
            }
            Step::Wait(_) | Step::Restart => {}
        }
        let mut all = self.grants.clone();
        for (uid, pattern, learned, deadline, name) in grants {
            let key = (uid.clone(), pattern.clone(), learned);
            if pattern.matches(name) && all.get(&key).is_none_or(|known| known.0 <= deadline) {
                all.insert(key, (deadline, name));
            }
        }
        if let Step::SetPods(pods) = step {
            self.pods = pods.clone();
        }
        all.retain(|key, (deadline, _)| *deadline > now && !self.elements_of(key).is_empty());
        self.grants = all;
    }

    fn elements_of(&self, (uid, pattern, learned): &(Uid, DomainPattern, IpAddr)) -> Vec<Element> {
        let pod = self.pods.get(uid).filter(|pod| pod.patterns.contains(pattern));
        (pod.into_iter().flat_map(|pod| &pod.addresses))
            .filter(|own| own.is_ipv6() == learned.is_ipv6())
            .map(|own| element(&own.to_string(), pattern.as_str(), &learned.to_string()))
            .collect()
    }

    fn elements(&self) -> BTreeSet<Element> {
        self.grants.keys().flat_map(|key| self.elements_of(key)).collect()
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn the_dataplane_holds_what_the_model_allows(history in any_history()) {
        let mut node = Node::new(Config::default());
        let mut model = Model::default();
        for step in &history {
            node.apply(step);
            model.apply(step, node.now);
            prop_assert_eq!(&node.installed, &model.elements());
            let earliest = model.grants.values().map(|(deadline, _)| at(*deadline)).min();
            prop_assert_eq!(node.cache.next_deadline(), earliest);
        }
    }

    #[test]
    fn budgets_hold_and_a_pod_loses_addresses_to_another_only_on_a_full_node(
        history in any_history(),
        max_per_pod in 1..6usize,
        max_per_node in 1..16usize,
    ) {
        let mut node = Node::new(Config { max_per_pod, max_per_node, ..Config::default() });
        for step in &history {
            let changes = node.apply(step);
            let held = node.cache.stats().addresses;
            prop_assert!(held <= max_per_node);
            prop_assert!(node.cache.pods.values().all(|state| state.learned.len() <= max_per_pod));
            if let Step::Answer { to, .. } = step
                && let Some((_, asker)) = node.cache.pods().find(|(_, pod)| pod.addresses.contains(&address(to)))
            {
                let is_own = |element: &Element| asker.addresses.contains(&element.pod);
                prop_assert!(changes.add.iter().all(is_own));
                prop_assert!(held == max_per_node || changes.delete.iter().all(is_own));
            }
        }
    }
}
