//! One endpoint of the stand-in: changing it, and judging it now and through its history.

use std::cell::RefCell;
use std::thread;

use super::{Endpoint, Entry, Finished, Hns, Mark, Policy, Verb, Verdict, evaluate};
use crate::{TIMEOUT, wait_until};

/// An expectation is `allow` or `block` and then a [`Packet`](super::Packet), such as
/// `"block in 192.0.2.1 80/tcp"`. `block` needs a Block rule: falling off the end is not enough.
#[derive(Clone)]
pub struct Nic {
    hns: Hns,
    pub id: String,
}

impl Nic {
    pub(super) fn new(hns: &Hns, id: &str) -> Self {
        Self {
            hns: hns.clone(),
            id: id.to_owned(),
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.hns
            .inspect(|node, _| node.endpoints.get(&self.id).cloned())
            .expect("the endpoint exists")
    }

    pub fn exists(&self) -> bool {
        self.hns.inspect(|node, _| node.endpoints.contains_key(&self.id))
    }

    /// The first.
    pub fn address(&self) -> String {
        self.endpoint().addresses[0].to_string()
    }

    pub fn policies(&self) -> Vec<Policy> {
        self.endpoint().policies
    }

    /// Changes the endpoint behind the agent's back.
    pub fn edit(&self, change: impl FnOnce(&mut Endpoint)) {
        self.hns.transact(|node, _| {
            let mut endpoint = node.endpoints[&self.id].clone();
            change(&mut endpoint);
            ((), vec![Entry::Endpoint(endpoint)])
        });
    }

    pub fn remove(&self) {
        self.hns.append(vec![Entry::EndpointGone(self.id.clone())]);
    }

    /// Every modify call that has returned, whatever came of it.
    pub fn writes(&self) -> Vec<Finished> {
        self.hns
            .calls_since(Mark::START, |finished| finished.call.is(Verb::Modify, &self.id))
    }

    /// How many calls a delay or a hang has held up, including any that it still holds.
    pub fn stalled(&self, verb: Verb) -> usize {
        let is_ours = |entry: &&Entry| matches!(entry, Entry::Stalled(call) if call.is(verb, &self.id));
        self.hns
            .inspect(|_, history| history.iter().filter(is_ours).count())
    }

    /// Waits for `count` more reads. That measures "nothing further happens" by the agent's own pace.
    #[track_caller]
    pub fn wait_for_reads(&self, count: usize) {
        let mark = self.hns.mark();
        wait_until(
            &format!("{count} more reads of endpoint {}", self.id),
            TIMEOUT,
            || {
                self.hns
                    .calls_since(mark, |finished| finished.call.is(Verb::Query, &self.id))
                    .len()
                    >= count
            },
        );
    }

    /// Waits until all the expectations hold at once. One must be an `allow`, as the positive control.
    #[track_caller]
    pub fn wait_for(&self, expectations: &[impl AsRef<str>]) -> Mark {
        assert!(
            expectations
                .iter()
                .any(|line| line.as_ref().starts_with("allow ")),
            "no positive control"
        );
        let last = LastMismatch::default();
        let mut mark = Mark::START;
        wait_until(
            &format!("the expected verdicts on endpoint {}", self.id),
            TIMEOUT,
            || {
                let endpoint;
                (endpoint, mark) = self
                    .hns
                    .inspect(|node, all| (node.endpoints[&self.id].clone(), Mark(all.len())));
                last.0.replace(check(&endpoint, expectations).err());
                last.0.borrow().is_none()
            },
        );
        mark
    }

    #[track_caller]
    pub fn assert(&self, expectations: &[impl AsRef<str>]) {
        self.assert_ever_since(self.hns.mark(), expectations);
    }

    /// The expectations held at `mark` and after each change since, so there was no gap, however short.
    #[track_caller]
    pub fn assert_ever_since(&self, mark: Mark, expectations: &[impl AsRef<str>]) {
        let states = self.hns.inspect(|_, history| {
            let state = |entry: &Entry| match entry {
                Entry::Endpoint(endpoint) if endpoint.id == self.id => Some(endpoint.clone()),
                _ => None,
            };
            let (before, after) = history.split_at(mark.0);
            before
                .iter()
                .rev()
                .find_map(state)
                .into_iter()
                .chain(after.iter().filter_map(state))
                .collect::<Vec<_>>()
        });
        for (changes, endpoint) in states.iter().enumerate() {
            if let Err(mismatch) = check(endpoint, expectations) {
                panic!("after {changes} changes: {mismatch}");
            }
        }
    }
}

/// Says, when a wait times out, what was still wrong.
#[derive(Default)]
struct LastMismatch(RefCell<Option<String>>);

impl Drop for LastMismatch {
    fn drop(&mut self) {
        if let Some(mismatch) = self.0.take().filter(|_| thread::panicking()) {
            eprintln!("{mismatch}");
        }
    }
}

fn check(endpoint: &Endpoint, expectations: &[impl AsRef<str>]) -> Result<(), String> {
    for line in expectations.iter().map(AsRef::as_ref) {
        let (expected, packet) = match line.split_once(' ') {
            Some(("allow", packet)) => (Verdict::Allowed, packet),
            Some(("block", packet)) => (Verdict::Blocked, packet),
            _ => panic!("{line:?} starts with neither allow nor block"),
        };
        let verdict = evaluate(endpoint, &packet.parse().expect("a packet"));
        if verdict != Ok(expected) {
            let policies = endpoint
                .policies
                .iter()
                .take(40)
                .map(|policy| serde_json::json!(policy).to_string());
            let policies: Vec<_> = policies.map(|policy| format!("  {policy:.400}")).collect();
            return Err(format!(
                "expected {line:?}, got {verdict:?} from\n{}",
                policies.join("\n")
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::hns::{Hns, presets};

    #[test]
    #[should_panic(expected = "after 1 changes")]
    fn a_gap_that_has_closed_again_is_still_found() {
        let folder = tempfile::tempdir().unwrap();
        let nic = Hns::new(folder.path()).attach(&["198.18.1.6"], presets::default_deny());
        let mark = nic.hns.mark();
        nic.edit(|endpoint| endpoint.policies = presets::aks());
        nic.edit(|endpoint| endpoint.policies = presets::default_deny());
        nic.assert(&["block in 192.0.2.1 80/tcp"]);
        nic.assert_ever_since(mark, &["block in 192.0.2.1 80/tcp"]);
    }
}
