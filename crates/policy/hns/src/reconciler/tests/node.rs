//! A reconciler, and an HNS in memory whose calls take simulated time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::address::parse_cidr;
use fairlead_model::plan::{
    self, Action, DefaultAction, Filter, MemberChange, NodePlan, PeerPort, PeerSetName, Peers, PlanUpdate,
    Profile, Rule, Tier, TierKind,
};
use fairlead_model::pod::NewSandbox;
use fairlead_model::policy::{Direction, Origin};
use fairlead_model::ports::Ports;
use fairlead_model::report::PodFault;
use fairlead_model::{ObjectName, Uid};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::acl::{Acl, Acls};
use crate::endpoint::Endpoint;
use crate::hcn::HcnError;
use crate::job::{Job, JobResult};
use crate::load_balancers::DirectServerReturn;
use crate::reconciler::{AuditRecord, Options, Reconciler};

pub const NODE: &str = "198.18.0.1";
pub const WEB: &str = "198.18.1.6";
pub const DB: &str = "198.18.1.7";
/// An endpoint is in this state until a container attaches it.
pub const CREATED: u64 = 1;
pub const INVALID_POLICY: u32 = 0x803B_000D;
pub const UNSPECIFIED: u32 = 0x8000_4005;

type Hook<T, Answer> = Box<dyn FnMut(&mut T) -> Answer>;

pub struct Node {
    pub reconciler: Reconciler,
    pub now: Instant,
    /// These are in the form in which HNS would report them.
    pub endpoints: BTreeMap<Uuid, Value>,
    /// Our ACLs in each write, and whether it succeeded.
    pub writes: Vec<(Acls, bool)>,
    pub audited: Vec<AuditRecord>,
    pub npm_set_removals: usize,
    pub dsr: DirectServerReturn,
    pub write_takes: Duration,
    /// The code, if any, with which a write of these ACLs fails.
    pub rejection: Hook<Acls, Option<u32>>,
    /// What becomes of an endpoint's policies after a write that succeeded, and after one that failed.
    pub after_success: Hook<Vec<Value>, ()>,
    pub after_failure: Hook<Vec<Value>, ()>,
    /// The code, if any, with which a listing or a read fails.
    pub failure: Hook<Job, Option<u32>>,
    pub hangs: Hook<Job, bool>,
    /// The calls that hang: when each began, and what it would return.
    pub hung: Vec<(Instant, JobResult)>,
    running: Vec<(Instant, Job)>,
}

impl Node {
    pub fn new() -> Self {
        let mut node = Self::restarted(None);
        let addresses = [NODE, "2001:db8::1"].map(ip).into();
        node.apply(&PlanUpdate {
            node_addresses: Some(addresses),
            ..PlanUpdate::default()
        });
        node
    }

    pub fn restarted(saved: Option<NodePlan>) -> Self {
        let now = Instant::now();
        let second = Duration::from_secs(1);
        let options = Options {
            allow_to_node: Ports::NONE,
            peer_coalesce: second,
            resync: 5 * second,
        };
        Self {
            reconciler: Reconciler::new(options, saved, now),
            now,
            endpoints: BTreeMap::new(),
            writes: Vec::new(),
            audited: Vec::new(),
            npm_set_removals: 0,
            dsr: DirectServerReturn::Enabled,
            write_takes: Duration::from_millis(10),
            rejection: Box::new(|_| None),
            after_success: Box::new(|_| ()),
            after_failure: Box::new(|_| ()),
            failure: Box::new(|_| None),
            hangs: Box::new(|_| false),
            hung: Vec::new(),
            running: Vec::new(),
        }
    }

    /// The node has one pod, `web`, which is isolated under `rules`.
    pub fn with_web(rules: &[Rule]) -> (Self, Uuid) {
        let mut node = Self::new();
        node.pod("web", WEB, Some(rules));
        let id = node.attach(WEB, 0);
        (node, id)
    }

    /// Applies `update` as the next revision.
    pub fn apply(&mut self, update: &PlanUpdate) {
        let revision = self.reconciler.plan().revision + 1;
        self.reconciler.apply(
            &PlanUpdate {
                revision,
                ..update.clone()
            },
            self.now,
        );
    }

    /// The pod is isolated for ingress if it has `rules`. `name` may start with `namespace/`.
    pub fn pod(&mut self, name: &str, address: &str, rules: Option<&[Rule]>) {
        let ingress = rules.map_or_else(Filter::default, |rules| filter(rules, DefaultAction::Deny));
        self.pod_with_filter(name, address, ingress);
    }

    pub fn pod_with_filter(&mut self, name: &str, address: &str, ingress: Filter) {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let pod = plan::Endpoint {
            pod: ObjectName::new(namespace, name),
            addresses: [ip(address)].into(),
            links: Default::default(),
            node_local_dns: Default::default(),
            profile: Arc::new(Profile {
                ingress,
                ..Profile::default()
            }),
        };
        self.apply(&PlanUpdate {
            endpoints: [(Uid::new(name), Some(pod))].into(),
            ..PlanUpdate::default()
        });
    }

    pub fn members(&mut self, selector: &str, members: &[&str]) {
        let name = set(selector);
        let added: Vec<_> = members.iter().copied().map(ip).collect();
        let old = self
            .reconciler
            .plan()
            .peer_sets
            .get(&name)
            .into_iter()
            .flat_map(|set| &set.members);
        let removed = old.filter(|member| !added.contains(member)).copied().collect();
        let change = MemberChange {
            synced: true,
            added,
            removed,
        };
        self.apply(&PlanUpdate {
            peer_sets: [(name, Some(change))].into(),
            ..PlanUpdate::default()
        });
    }

    /// Sandbox 0 means that the endpoint has none.
    pub fn attach(&mut self, address: &str, sandbox: u128) -> Uuid {
        let id = Uuid::from_u128(self.endpoints.len() as u128 + 1);
        let endpoint = json!({
            "IpConfigurations": [{"IpAddress": address}],
            "HostComputeNamespace": Uuid::from_u128(sandbox).to_string(),
            "Policies": [acl("Block", "Out", 200), acl("Allow", "In", 65500), acl("Allow", "Out", 65500)],
        });
        self.endpoints.insert(id, endpoint);
        id
    }

    pub fn run(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        for _ in 0..100_000 {
            for mut job in self.reconciler.jobs(self.now) {
                if (self.hangs)(&mut job) {
                    let done = self.answer(job);
                    self.hung.push((self.now, done));
                    continue;
                }
                let is_write = matches!(job, Job::Write(..));
                let takes = if is_write {
                    self.write_takes
                } else {
                    Duration::from_millis(1)
                };
                self.running.push((self.now + takes, job));
            }
            self.audited.extend(self.reconciler.take_audit_records());
            if self.now == end {
                return;
            }
            let returns = self.running.iter().map(|(at, _)| *at);
            let now = returns
                .fold(self.reconciler.deadline(self.now), Instant::min)
                .clamp(self.now, end);
            self.now = now;
            for (_, job) in self
                .running
                .extract_if(.., |(at, _)| *at <= now)
                .collect::<Vec<_>>()
            {
                let done = self.answer(job);
                self.reconciler.finish(done, now);
            }
        }
        panic!("the reconciler spins");
    }

    /// The calls that hung return what they found when they began.
    pub fn release(&mut self) {
        for (began, mut done) in std::mem::take(&mut self.hung) {
            if let JobResult::Read(_, Ok(endpoint)) = &mut done {
                endpoint.read_took = self.now - began;
            }
            self.reconciler.finish(done, self.now);
        }
    }

    pub fn policies(&mut self, id: Uuid) -> &mut Vec<Value> {
        self.endpoints.get_mut(&id).unwrap()["Policies"]
            .as_array_mut()
            .unwrap()
    }

    pub fn held(&self, id: Uuid) -> Endpoint {
        Endpoint::parse(&self.endpoints[&id])
    }

    pub fn is_isolated(&self, id: Uuid) -> bool {
        self.held(id).is_blocked_by_us(Direction::Ingress)
    }

    /// Whether one of our Allows names this peer and port.
    pub fn admits(&self, id: Uuid, peer: &str, port: u16) -> bool {
        self.held(id).ours.iter().any(|Acl { purpose, traffic, .. }| {
            !purpose.blocks()
                && traffic
                    .addresses
                    .as_ref()
                    .is_none_or(|addresses| addresses.contains(ip(peer)))
                && traffic.ports.as_ref().is_none_or(|ports| ports.contains(port))
        })
    }

    pub fn failed_writes(&self) -> usize {
        self.writes.iter().filter(|(_, succeeded)| !succeeded).count()
    }

    pub fn fault(&self, pod: &str) -> Option<(PodFault, String)> {
        let mut reports = self.reconciler.report(self.now).pod_reports.into_iter();
        reports
            .find(|report| report.uid == Uid::new(pod))
            .map(|report| (report.fault, report.message))
    }

    fn ids_where(&self, is_wanted: impl Fn(&Value) -> bool) -> BTreeSet<Uuid> {
        let wanted = self.endpoints.iter().filter(|(_, endpoint)| is_wanted(endpoint));
        wanted.map(|(id, _)| *id).collect()
    }

    fn answer(&mut self, mut job: Job) -> JobResult {
        let error = |code| HcnError {
            code,
            message: "no".into(),
        };
        match ((self.failure)(&mut job), &job) {
            (Some(code), Job::List) => return JobResult::Listed(Err(error(code))),
            (Some(code), Job::CheckDsr) => return JobResult::CheckedDsr(Err(error(code))),
            (Some(code), Job::Read(id)) => return JobResult::Read(*id, Err(error(code))),
            _ => {}
        }
        match job {
            Job::List => JobResult::Listed(Ok(self.ids_where(|endpoint| endpoint["State"] != CREATED))),
            Job::ListUnattached(known) => {
                let created = self.ids_where(|endpoint| endpoint["State"] == CREATED);
                JobResult::ListedUnattached(Ok(&created - &known))
            }
            Job::Find(sandboxes) => {
                let find = |sandbox: NewSandbox| {
                    let ids = self
                        .ids_where(|endpoint| endpoint["HostComputeNamespace"] == json!(sandbox.namespace));
                    (sandbox, Ok(ids))
                };
                JobResult::Found(sandboxes.into_iter().map(find).collect())
            }
            Job::CheckDsr => JobResult::CheckedDsr(Ok(self.dsr)),
            Job::RemoveNpmSets => {
                self.npm_set_removals += 1;
                JobResult::RemovedNpmSets(Ok(0))
            }
            Job::Read(id) | Job::Write(id, _) if !self.endpoints.contains_key(&id) => match job {
                Job::Read(_) => JobResult::Read(id, Err(error(0x803B_0002))),
                _ => JobResult::Written(id, Err(error(0x803B_0002))),
            },
            Job::Read(id) => JobResult::Read(id, Ok(Box::new(self.held(id)))),
            Job::Write(id, request) => {
                let mut settings = serde_json::from_str::<Value>(&request).unwrap()["Settings"].take();
                let mut ours = Endpoint::parse(&settings).ours;
                let rejection = (self.rejection)(&mut ours);
                self.writes.push((ours, rejection.is_none()));
                let policies = &mut self.endpoints.get_mut(&id).unwrap()["Policies"];
                if rejection.is_none() {
                    *policies = settings["Policies"].take();
                }
                let hook = if rejection.is_none() {
                    &mut self.after_success
                } else {
                    &mut self.after_failure
                };
                hook(policies.as_array_mut().unwrap());
                JobResult::Written(id, rejection.map(error).map_or(Ok(()), Err))
            }
        }
    }
}

pub fn acl(action: &str, direction: &str, priority: u16) -> Value {
    json!({"Type": "ACL", "Settings": {"Action": action, "Direction": direction, "Priority": priority}})
}

pub fn filter(rules: &[Rule], otherwise: DefaultAction) -> Filter {
    let rules = rules.iter().cloned().map(Arc::new).collect();
    Filter {
        tiers: vec![Tier {
            kind: TierKind::NetworkPolicy,
            policies: Vec::new(),
            rules,
        }],
        otherwise,
    }
}

pub fn from_cidr(cidr: &str, ports: &str) -> Rule {
    rule(
        Peers::Only {
            cidrs: [parse_cidr(cidr).unwrap()].into_iter().collect(),
            sets: [].into(),
        },
        ports,
    )
}

pub fn from_pods(selector: &str, ports: &str) -> Rule {
    rule(
        Peers::Only {
            cidrs: Default::default(),
            sets: [set(selector)].into(),
        },
        ports,
    )
}

fn rule(peers: Peers, ports: &str) -> Rule {
    let origin = Origin {
        policy: Arc::new(ObjectName::new("default", "policy")),
        rule: 0,
    };
    Rule {
        action: Action::Accept,
        peers,
        ports: ports.parse().unwrap(),
        origin,
    }
}

fn set(selector: &str) -> PeerSetName {
    PeerSetName {
        selector: selector.into(),
        port: PeerPort::Irrelevant,
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}
