//! One endpoint of the stand-in. A test can change it, and check its verdicts now and through its history.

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

    /// Returns the endpoint's first IP address.
    pub fn address(&self) -> String {
        self.endpoint().addresses[0].to_string()
    }

    pub fn policies(&self) -> Vec<Policy> {
        self.endpoint().policies
    }

    /// Changes the endpoint as another program would.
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

    /// Returns every modify call that has finished, whether or not it succeeded.
    pub fn writes(&self) -> Vec<Finished> {
        self.hns
            .calls_since(Mark::START, |finished| finished.call.is(Verb::Modify, &self.id))
    }

    /// Counts the calls that a delay or a hang has blocked, including any that are still blocked.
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
                last.0.replace(find_mismatch(&endpoint, expectations));
                last.0.borrow().is_none()
            },
        );
        mark
    }

    #[track_caller]
    pub fn assert(&self, expectations: &[impl AsRef<str>]) {
        self.assert_ever_since(self.hns.mark(), expectations);
    }

    /// Asserts that the expectations held at `mark` and after each change since, so that there was no gap.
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
            if let Some(mismatch) = find_mismatch(endpoint, expectations) {
                panic!("after {changes} changes: {mismatch}");
            }
        }
    }
}

/// Prints the last mismatch when a wait times out.
#[derive(Default)]
struct LastMismatch(RefCell<Option<String>>);

impl Drop for LastMismatch {
    fn drop(&mut self) {
        if let Some(mismatch) = self.0.take().filter(|_| thread::panicking()) {
            eprintln!("{mismatch}");
        }
    }
}

/// Describes the first expectation that does not hold.
fn find_mismatch(endpoint: &Endpoint, expectations: &[impl AsRef<str>]) -> Option<String> {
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
            return Some(format!(
                "expected {line:?}, got {verdict:?} from\n{}",
                policies.join("\n")
            ));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use crate::hns::{Hns, presets};

    #[test]
    #[should_panic(expected = "after 1 changes")]
    fn a_gap_that_has_closed_again_is_still_found() {
        let dir = tempfile::tempdir().unwrap();
        let nic = Hns::new(dir.path()).attach(&["198.18.1.6"], presets::default_deny());
        let mark = nic.hns.mark();
        nic.edit(|endpoint| endpoint.policies = presets::aks());
        nic.edit(|endpoint| endpoint.policies = presets::default_deny());
        nic.assert(&["block in 192.0.2.1 80/tcp"]);
        nic.assert_ever_since(mark, &["block in 192.0.2.1 80/tcp"]);
    }
}
