//! The pool against a plain model of a node, its pods and Azure, through random steps.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::Scaler;

const GRACE: Duration = Duration::from_secs(120);
const BATCH: i64 = 4;

#[derive(Clone, Debug)]
enum Step {
    /// A new sandbox of this pod. If `false`, it dies before it has a link.
    Start(u8, bool),
    Repeat(usize),
    Stop(usize),
    /// It goes without a release.
    Vanish(usize),
    /// The Pod goes, and its sandboxes run on.
    ForceDelete(u8),
    ReportStatus,
    Scan(u64),
    Scale(bool),
    AzureActs,
    HostCatchesUp,
    /// The change does not reach the disk.
    FailedRequest(u8),
    Restart {
        loses_state: bool,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let pod = 0..12u8;
    let index = any::<usize>;
    prop_oneof![
        8 => (pod.clone(), prop::bool::weighted(0.9)).prop_map(|(pod, lives)| Step::Start(pod, lives)),
        1 => index().prop_map(Step::Repeat),
        4 => index().prop_map(Step::Stop),
        2 => index().prop_map(Step::Vanish),
        2 => pod.clone().prop_map(Step::ForceDelete),
        2 => Just(Step::ReportStatus),
        4 => (0..100u64).prop_map(Step::Scan),
        4 => prop::bool::weighted(0.2).prop_map(Step::Scale),
        3 => Just(Step::AzureActs),
        3 => Just(Step::HostCatchesUp),
        1 => pod.prop_map(Step::FailedRequest),
        1 => any::<bool>().prop_map(|loses_state| Step::Restart { loses_state }),
    ]
}

#[derive(Clone)]
struct Running {
    link: u32,
    pod: String,
    address: IpAddr,
    /// The saved state has not been lost since it started.
    is_recorded: bool,
}

struct World {
    pool: Pool,
    record: FakeRecord,
    scaler: Scaler,
    now: Instant,
    sandboxes: u32,
    running: Vec<Running>,
    pods: BTreeMap<String, Vec<IpAddr>>,
    /// Each of the node's addresses, with the version that added it.
    azure: BTreeMap<u8, i64>,
    next_host: u8,
    version: i64,
    host_version: i64,
    spec: fairlead_model::pool_config::Spec,
}

impl World {
    fn new() -> Self {
        let mut world = Self {
            pool: ready(PoolConfig::default(), true),
            record: FakeRecord::default(),
            scaler: Scaler::default(),
            now: Instant::now(),
            sandboxes: 0,
            running: Vec::new(),
            pods: BTreeMap::new(),
            azure: BTreeMap::new(),
            next_host: 1,
            version: 0,
            host_version: 0,
            spec: Default::default(),
        };
        world.publish_pool_config();
        for step in [Step::Scale(false), Step::AzureActs, Step::HostCatchesUp] {
            world.take(step);
        }
        world
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Start(pod, lives) => self.start(format!("p{pod}"), lives),
            Step::Repeat(index) => {
                if let Some(sandbox) = self
                    .pick(index)
                    .map(|at| self.running[at].clone())
                    .filter(|it| it.is_recorded)
                {
                    assert_eq!(
                        take(&mut self.pool, &sandbox.link.to_string(), &sandbox.pod),
                        Ok(sandbox.address)
                    );
                }
            }
            Step::Stop(index) => {
                if let Some(stopped) = self.pick(index).map(|at| self.running.remove(at)) {
                    self.pool.release(&sandbox(&stopped.link.to_string()));
                }
            }
            Step::Vanish(index) => _ = self.pick(index).map(|at| self.running.remove(at)),
            Step::ForceDelete(pod) => {
                self.pods.remove(&format!("p{pod}"));
                self.pool.set_pods(&self.pod_list());
            }
            Step::ReportStatus => {
                for (name, reported) in &mut self.pods {
                    let newest = self.running.iter().rfind(|sandbox| sandbox.pod == *name);
                    *reported = newest.map(|sandbox| sandbox.address).into_iter().collect();
                }
                self.pool.set_pods(&self.pod_list());
            }
            Step::Scan(seconds) => self.scan(Duration::from_secs(seconds)),
            Step::Scale(is_exhausted) => {
                let spec = self.scaler.plan(&mut self.pool, is_exhausted, self.now).unwrap();
                let still_there = |name: &&String| self.azure.contains_key(&name.parse().unwrap());
                assert!(
                    self.spec
                        .not_in_use
                        .iter()
                        .filter(still_there)
                        .all(|name| spec.not_in_use.contains(name))
                );
                self.spec = spec;
                self.publish_pool_config();
            }
            Step::AzureActs => {
                self.version += 1;
                self.azure
                    .retain(|host, _| !self.spec.not_in_use.contains(&host.to_string()));
                while (self.azure.len() as i64) < self.spec.requested && self.next_host < u8::MAX {
                    self.azure.insert(self.next_host, self.version);
                    self.next_host += 1;
                }
                self.publish_pool_config();
            }
            Step::HostCatchesUp => {
                self.host_version = self.version;
                self.pool.set_host_versions(&[("nc".into(), self.version)].into());
            }
            Step::FailedRequest(pod) => {
                let on_disk = self.pool.allocations().clone();
                _ = take(&mut self.pool, "refused", &format!("p{pod}"));
                self.pool.restore(on_disk);
            }
            Step::Restart { loses_state } => {
                let saved = (self.pool.allocations().clone(), self.pool.nc_versions().clone());
                let (allocations, nc_versions) = if loses_state { Default::default() } else { saved };
                for sandbox in &mut self.running {
                    sandbox.is_recorded &= !loses_state;
                }
                self.pool = Pool::new(allocations, nc_versions, true);
                self.scaler = Scaler::default();
                self.publish_pool_config();
                self.pool.set_pods(&self.pod_list());
                self.scan(Duration::ZERO);
            }
        }
        self.check();
    }

    fn start(&mut self, pod: String, lives: bool) {
        self.pods.entry(pod.clone()).or_default();
        self.pool.set_pods(&self.pod_list());
        self.sandboxes += 1;
        let available = self.pool.stats().available;
        let Ok(address) = take(&mut self.pool, &self.sandboxes.to_string(), &pod) else {
            return assert_eq!(available, 0, "refused, with an address available");
        };
        let host = *self
            .azure
            .keys()
            .find(|host| ip(**host) == address)
            .expect("an address of this node's");
        assert!(
            self.azure[&host] <= self.host_version,
            "{address} is not programmed"
        );
        assert!(
            !self.spec.not_in_use.contains(&host.to_string()),
            "{address} is being given back"
        );
        if lives {
            self.running.push(Running {
                link: self.sandboxes,
                pod,
                address,
                is_recorded: true,
            });
        }
    }

    fn scan(&mut self, after: Duration) {
        self.now += after;
        let links: Vec<_> = self.running.iter().map(|sandbox| sandbox.link).collect();
        let ips_in_use = self
            .running
            .iter()
            .map(|sandbox| (sandbox.address, [sandbox.link].into()))
            .collect();
        self.record.scan(&mut self.pool, ips_in_use, &links, self.now);
        self.pool.reclaim_abandoned(&self.pod_list(), GRACE, self.now);
    }

    fn check(&self) {
        let addresses: BTreeSet<_> = self.running.iter().map(|sandbox| sandbox.address).collect();
        assert_eq!(addresses.len(), self.running.len(), "an address was given twice");
        let node_has: BTreeSet<_> = self.azure.keys().copied().map(ip).collect();
        assert!(
            addresses.is_subset(&node_has),
            "Azure took an address that is in use"
        );
        for Running { link, address, .. } in self.running.iter().filter(|sandbox| sandbox.is_recorded) {
            let owner = self
                .pool
                .allocations()
                .owners()
                .find(|owner| owner.sandbox.container == link.to_string());
            assert_eq!(
                owner.map(|owner| &owner.addresses),
                Some(&[*address].into()),
                "a live sandbox lost its address"
            );
        }
        assert_eq!(self.pool.stats().total(), node_has.len() as u64);
    }

    fn pick(&self, index: usize) -> Option<usize> {
        index.checked_rem(self.running.len())
    }

    fn pod_list(&self) -> Vec<Pod> {
        self.pods
            .iter()
            .map(|(name, addresses)| pod(name, addresses))
            .collect()
    }

    fn publish_pool_config(&mut self) {
        let mut config = dynamic(self.version, self.azure.keys().copied());
        let scaling = config.scaling.as_mut().unwrap();
        scaling.batch_size = BATCH;
        scaling.max_count = 16;
        scaling.spec = self.spec.clone();
        self.pool.set_pool_config(config);
    }
}

proptest! {
    #![proptest_config(fairlead_testkit::arbitrary::seeded(256))]

    #[test]
    fn no_address_has_two_users_and_none_leaks(steps in prop::collection::vec(step(), 1..120)) {
        let mut world = World::new();
        for step in steps {
            world.take(step);
        }

        world.running.clear();
        world.pods.clear();
        world.take(Step::ReportStatus);
        for _ in 0..3 {
            for step in [Step::Scan(GRACE.as_secs()), Step::Scale(true), Step::AzureActs] {
                world.take(step);
            }
        }
        world.take(Step::Scan(GRACE.as_secs()));
        world.take(Step::Scale(true));
        prop_assert_eq!((world.pool.stats().assigned, world.spec.requested), (0, 1));
    }
}
