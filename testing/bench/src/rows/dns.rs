//! What `domainNames` costs: a lookup's delay, first packets, and kube-proxy's `iptables-save`.
//!
//! Every answer has an address that the pod does not hold, so each is a write, and past the budget an eviction.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::dns::{Query, Record, Resolver, Sink};
use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::pods::{Host, NODE_V4, Outcome, PodNetwork, Topology, Traffic, assert_dropped, send};
use fairlead_testkit::{Agent, AgentSpec, TIMEOUT, wait_until, write_then_rename};
use serde_json::{Value, json};

use super::Figures;
use super::iptables::time;
use super::snat::add_other_rules;
use crate::Context;
use crate::report::{Figure, Target, median, millis, percentile};

const LOOKUPS_PER_SECOND: u32 = 1000;
const HELD: &str = "fairlead_dns_answers_held_total";
const COMMITS: &str = "fairlead_nft_commits_total";
/// The lookups beside other work end even if that panics.
const MAX_BACKGROUND_LOOKUPS: usize = 30_000;

pub fn measure(context: &Context<'_>) -> Figures {
    let network = PodNetwork::new(Topology::Routed)?;
    let node = network.node.netns();
    let iptables = Iptables::new(node, "nft")?;
    let [learner, bystander] = [1, 2].map(|number| network.pod(number));
    let server = network.remote_pod(53);
    let _resolver = Resolver::start(&server, 53, |name| {
        let number = name.split('.').next().and_then(|label| label.parse().ok());
        vec![Record::address(
            name,
            30,
            Sink::address(number.expect("a number"), false),
        )]
    });
    let mut client = Client {
        resolver: server.addresses()[0],
        sink: Sink::new(&network),
        asked: 0,
    };
    // Conntrack runs on any node with kube-proxy, so it is part of the baseline.
    add_other_rules(&iptables, context.size(20_000, 400));
    let samples = context.size(10_000, 100);
    let without_agent = client.look_up(&learner, samples, || true);

    let manifests = node.dir().join("cluster.json");
    write_then_rename(&manifests, objects(&learner, &bystander).to_string());
    let agent = AgentSpec::new(node, &context.options.fairlead)
        .roles("policy")
        .manifests(manifests)
        .flag("--trusted-resolvers", client.resolver.to_string())
        .start();
    client.check_verdicts(&agent, &network, &learner);

    let count = |name| agent.metric(name).expect("a metric");
    let held = count(HELD);
    let without_rule = client.look_up(&bystander, samples, || true);
    let held = count(HELD) - held;
    let commits = count(COMMITS);
    let with_rule = client.look_up(&learner, context.size(100_000, 300), || true);
    let commits = count(COMMITS) - commits;
    // A datagram that is still on its way is not lost.
    thread::sleep(Duration::from_millis(200));
    let lost = client.sink.missing();

    let mut quiet = Vec::new();
    let mut busy = Vec::new();
    for _ in 0..context.size(7, 1) {
        quiet.push(time(node, &["iptables-nft-save"])?);
        busy.push(client.during(&learner, || time(node, &["iptables-nft-save"]))?);
    }

    let rate = format!("at {LOOKUPS_PER_SECOND} lookups a second");
    let delay = |name: &str, times: &[f64], percent| {
        Figure::new(name, percentile(times, percent), "ms")
            .samples(times.len())
            .with_baseline("with no agent", percentile(&without_agent, percent))
    };
    let must_be_zero = |name: &str, value, unit| Figure::new(name, value, unit).target(Target::AtMost(0.0));
    Ok(vec![
        delay(&format!("lookup {rate}, p99"), &with_rule, 99).target(Target::AboveBaseline(1.0)),
        delay(&format!("lookup {rate}, median"), &with_rule, 50),
        must_be_zero("first packets lost", lost as f64, "packets").samples(with_rule.len()),
        delay("lookup by a pod with no such rule, median", &without_rule, 50),
        must_be_zero("answers held for that pod", held, "answers").samples(without_rule.len()),
        must_be_zero("nftables commits while learning", commits, "commits"),
        Figure::new(format!("iptables-save, {rate}"), median(&busy), "ms")
            .samples(busy.len())
            .with_baseline("with none", median(&quiet))
            .target(Target::TimesBaseline(2.0)),
    ])
}

struct Client {
    resolver: IpAddr,
    sink: Sink,
    asked: usize,
}

impl Client {
    /// Sends one datagram to each address straight after its answer. Returns each lookup's milliseconds.
    fn look_up(&mut self, pod: &Host, count: usize, go_on: impl Fn() -> bool + Send) -> Vec<f64> {
        pod.netns().enter(move || {
            let start = Instant::now();
            let mut times = Vec::new();
            while times.len() < count && go_on() {
                let due = start + Duration::from_secs(times.len() as u64) / LOOKUPS_PER_SECOND;
                thread::sleep(due.saturating_duration_since(Instant::now()));
                self.asked += 1;
                let name = format!("{}.bucket.test", self.asked);
                let sent = Instant::now();
                Query::new(self.resolver, &name).send().expect("an answer");
                times.push(millis(sent.elapsed()));
                self.sink.send(Sink::address(self.asked, false));
            }
            times
        })
    }

    fn during<T>(&mut self, pod: &Host, work: impl FnOnce() -> T) -> T {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| self.look_up(pod, MAX_BACKGROUND_LOOKUPS, || !is_done.load(Ordering::Relaxed)));
            let result = work();
            is_done.store(true, Ordering::Relaxed);
            result
        })
    }

    /// Returns once an address is denied before its lookup, and allowed after it.
    fn check_verdicts(&self, agent: &Agent, network: &PodNetwork, pod: &Host) {
        agent.wait_ready();
        let server = network.remote_at(&[&Sink::address(0, false).to_string()]);
        let probes = pod.probes(&server, Traffic::Udp(443));
        assert_dropped(&probes);
        wait_until("a name to be allowed", TIMEOUT, || {
            let query = Query::new(self.resolver, "0.bucket.test");
            pod.netns().enter(|| query.send()).expect("an answer");
            send(&probes) == [Outcome::Answered]
        });
    }
}

fn objects(learner: &Host, bystander: &Host) -> Value {
    let pod = |name: &str, host: &Host| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "default", "name": name, "labels": {"app": name}},
            "spec": {"nodeName": "n1", "containers": [{"name": "main", "image": "none"}]},
            "status": {"phase": "Running", "podIP": host.addresses()[0]},
        })
    };
    let everywhere = json!([{"networks": ["0.0.0.0/0"]}]);
    let policy = json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": "names"},
        "spec": {
            "tier": "Admin", "priority": 1,
            "subject": {"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "learner"}}}},
            "egress": [
                {"action": "Accept", "to": everywhere, "protocols": [{"udp": {"destinationPort": {"number": 53}}}]},
                {"action": "Accept", "to": [{"domainNames": ["*.bucket.test"]}]},
                {"action": "Deny", "to": everywhere},
            ],
        },
    });
    let node = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"},
        "status": {"addresses": [{"type": "InternalIP", "address": NODE_V4}]},
    });
    let items = [node, pod("learner", learner), pod("bystander", bystander), policy];
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}
