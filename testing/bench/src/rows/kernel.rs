//! The kernel's peak memory during a change, above what it has before or after. The counts are the whole
//! machine's, so other work adds noise.

use std::thread;
use std::time::Duration;

use fairlead_testkit::{Signal, TIMEOUT, wait_until};
use serde_json::json;

use super::Figures;
use crate::Context;
use crate::fixture::Edit;
use crate::load::{OPEN_PORT, ingress_policy};
use crate::report::{Figure, Target};
use crate::usage::kernel_memory;

const TARGET: f64 = 64.0;
const INTERVAL: Duration = Duration::from_millis(1);
const LARGE_POLICY_PORT: u16 = OPEN_PORT + 2;

pub fn measure(context: &Context<'_>) -> Figures {
    let fixture = context.generated(context.standard_load())?;
    // The agent deletes old sets after a change is in force, and the kernel frees memory in the background.
    let pause = context.size(Duration::from_secs(1), Duration::ZERO);
    let settle = || thread::sleep(pause);
    let measure = |name: &str, change: &mut (dyn FnMut() + Send)| {
        settle();
        let before = kernel_memory();
        let peak = peak_during(|| {
            change();
            settle();
        });
        let after = kernel_memory();
        Figure::new(name, (peak - before.max(after)).max(0.0), "MiB")
            .with_baseline("what the change adds or frees for good", (after - before).abs())
            .target(Target::AtMost(TARGET))
    };

    let mut started = None;
    let mut figures = vec![measure("first load", &mut || started = Some(fixture.start()))];
    // With unbounded batches, as in the first release, the cases below take 5 GiB that no limit caps.
    if figures[0].value > 2.0 * TARGET {
        return Ok(figures);
    }
    let agent = started.expect("the agent has started");

    let except: Vec<_> = (0..context.size(5_000, 100))
        .map(|number| format!("2001:db8:9:{number:x}::1/128"))
        .collect();
    let block = json!([{"ipBlock": {"cidr": "2001:db8:9::/48", "except": except}}]);
    let selectors = (0..10).map(|number| {
        let absent = json!({"key": format!("absent-{number}"), "operator": "DoesNotExist"});
        json!({"namespaceSelector": {}, "podSelector": {"matchExpressions": [absent]}})
    });
    for (name, peers) in [
        (format!("{} IPv6 excepts", except.len()), block),
        ("ten selectors of every pod".into(), selectors.collect()),
    ] {
        let policy = ingress_policy("large", peers, LARGE_POLICY_PORT);
        figures.push(measure(&name, &mut || {
            fixture.generator().put(policy.clone());
            fixture.catch_up(Edit::Policy);
        }));
        figures.push(measure(&format!("{name}, deleted"), &mut || {
            fixture.generator().delete(policy.clone());
            fixture.catch_up(Edit::Policy);
        }));
    }

    // The deletion is one batch of `nft`'s, whose memory is not the agent's doing.
    agent.signal(Signal::SIGSTOP);
    fixture.hosts.node().run("nft delete table inet fairlead");
    figures.push(measure("repair of a deleted table", &mut || {
        agent.signal(Signal::SIGCONT);
        wait_until("a repair", TIMEOUT, || {
            agent.metric("fairlead_nft_drift_repairs_total") > Some(0.0)
        });
    }));
    fixture.check_verdicts();
    Ok(figures)
}

fn peak_during(change: impl FnOnce() + Send) -> f64 {
    thread::scope(|scope| {
        let change = scope.spawn(change);
        let mut peak = kernel_memory();
        while !change.is_finished() {
            thread::sleep(INTERVAL);
            peak = peak.max(kernel_memory());
        }
        peak
    })
}
