//! Chooses between iptables-nft and iptables-legacy, again at every check. The first rule that applies wins,
//! and nft wins a tie:
//!
//! - the back end with a chain of kubelet, then of kube-proxy, then of `azure-vnet`;
//! - the only one with our jump;
//! - the one that was used last;
//! - nft.

use std::fmt;

use fairlead_iptables::{Backend, Error};
use serde::{Serialize, Serializer};

use crate::{CHAIN, CNI_CHAIN, TABLE};

pub(crate) const HINT_TABLE: &str = "mangle";
/// The tables and chains that show which back end a node uses, the most reliable first.
const MARKER_CHAINS: [(&str, &str); 6] = [
    (HINT_TABLE, "KUBE-IPTABLES-HINT"),
    (HINT_TABLE, "KUBE-KUBELET-CANARY"),
    (HINT_TABLE, "KUBE-PROXY-CANARY"),
    (TABLE, "KUBE-POSTROUTING"),
    (TABLE, "KUBE-SERVICES"),
    (TABLE, CNI_CHAIN),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct BackendChoice {
    pub backend: Backend,
    pub reason: ChoiceReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChoiceReason {
    Requested,
    OnlyOneInstalled,
    HoldsChain(&'static str),
    HoldsOurJump,
    UsedLast,
    Default,
}

/// What the choice needs to know of a node that has both back ends.
pub(super) trait Node {
    fn has_chain(&self, backend: Backend, table: &str, chain: &str) -> Result<bool, Error>;
    fn has_our_jump(&self, backend: Backend) -> Result<bool, Error>;
}

/// At boot there may be no marker chain yet. The rules work in either back end, so we guess and do not wait.
pub(super) fn choose(node: &impl Node, last: Option<Backend>) -> Result<BackendChoice, Error> {
    let mut prober = Prober::default();
    for (table, chain) in MARKER_CHAINS {
        let has_marker = |&backend: &Backend| prober.probe(backend, || node.has_chain(backend, table, chain));
        if let Some(backend) = Backend::ALL.into_iter().find(has_marker) {
            return Ok(BackendChoice {
                backend,
                reason: ChoiceReason::HoldsChain(chain),
            });
        }
        // A kernel may lack nftables permanently. Legacy is unreadable only while its lock is held, so a less
        // reliable marker in nft must not win meanwhile.
        if !prober.can_read(Backend::Legacy) {
            break;
        }
    }
    let holds_jump = |&backend: &Backend| prober.probe(backend, || node.has_our_jump(backend));
    let with_jump: Vec<Backend> = Backend::ALL.into_iter().filter(holds_jump).collect();
    let last = last.filter(|&backend| prober.can_read(backend));
    match (prober.failures.into_iter().next(), with_jump.as_slice(), last) {
        (None, &[backend], _) => Ok(BackendChoice {
            backend,
            reason: ChoiceReason::HoldsOurJump,
        }),
        (_, _, Some(backend)) => Ok(BackendChoice {
            backend,
            reason: ChoiceReason::UsedLast,
        }),
        // The marker chains may all be in the back end that we could not read.
        (Some((_, error)), ..) => Err(error),
        (None, ..) => Ok(BackendChoice {
            backend: Backend::Nft,
            reason: ChoiceReason::Default,
        }),
    }
}

/// Stops asking a back end after its first failure, since each may cost a wait for the lock.
#[derive(Default)]
struct Prober {
    failures: Vec<(Backend, Error)>,
}

impl Prober {
    fn can_read(&self, backend: Backend) -> bool {
        self.failures.iter().all(|(failed, _)| *failed != backend)
    }

    fn probe(&mut self, backend: Backend, query: impl FnOnce() -> Result<bool, Error>) -> bool {
        if !self.can_read(backend) {
            return false;
        }
        query().unwrap_or_else(|error| {
            self.failures.push((backend, error));
            false
        })
    }
}

impl fmt::Display for ChoiceReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => write!(f, "set by --iptables"),
            Self::OnlyOneInstalled => write!(f, "the only one installed"),
            Self::HoldsChain(chain) => write!(f, "it holds the chain {chain}"),
            Self::HoldsOurJump => write!(f, "no Kubernetes chains yet, and it holds the jump to {CHAIN}"),
            Self::UsedLast => write!(f, "no Kubernetes chains yet, and it was used last"),
            Self::Default => write!(f, "no Kubernetes chains yet, and it is the default"),
        }
    }
}

impl Serialize for ChoiceReason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use Backend::{Legacy, Nft};

    use super::*;

    const HINT: &str = "KUBE-IPTABLES-HINT";
    const JUMP: &str = "our jump";
    const UNREADABLE: &str = "unreadable";

    /// What the nft and the legacy back end hold.
    struct FakeNode<'a>(&'a [&'a str], &'a [&'a str]);

    impl Node for FakeNode<'_> {
        fn has_chain(&self, backend: Backend, _: &str, chain: &str) -> Result<bool, Error> {
            let held = if backend == Nft { self.0 } else { self.1 };
            if held == [UNREADABLE] {
                Err(Error::BackendNotInstalled(backend))
            } else {
                Ok(held.contains(&chain))
            }
        }

        fn has_our_jump(&self, backend: Backend) -> Result<bool, Error> {
            self.has_chain(backend, TABLE, JUMP)
        }
    }

    fn chosen(nft: &[&str], legacy: &[&str], last: Option<Backend>) -> Option<Backend> {
        choose(&FakeNode(nft, legacy), last)
            .ok()
            .map(|choice| choice.backend)
    }

    #[test]
    fn the_most_reliable_marker_chain_wins() {
        assert_eq!(chosen(&["KUBE-SERVICES", JUMP], &[HINT], Some(Nft)), Some(Legacy));
        assert_eq!(
            chosen(&["KUBE-PROXY-CANARY"], &["SWIFT", JUMP], Some(Legacy)),
            Some(Nft)
        );
        assert_eq!(chosen(&[JUMP], &["SWIFT"], None), Some(Legacy));
        assert_eq!(chosen(&[HINT], &[HINT], Some(Legacy)), Some(Nft));
    }

    #[test]
    fn with_no_marker_chain_the_rules_stay_where_they_are_or_were() {
        assert_eq!(chosen(&[], &[JUMP], Some(Nft)), Some(Legacy));
        assert_eq!(chosen(&[JUMP], &[JUMP], Some(Legacy)), Some(Legacy));
        assert_eq!(chosen(&[], &[], Some(Legacy)), Some(Legacy));
        assert_eq!(chosen(&[], &[], None), Some(Nft));
    }

    #[test]
    fn an_unreadable_back_end_is_not_taken_for_an_unused_one() {
        assert_eq!(chosen(&[JUMP], &[UNREADABLE], Some(Legacy)), None);
        assert_eq!(chosen(&["KUBE-SERVICES"], &[UNREADABLE], None), None);
        assert_eq!(chosen(&[HINT], &[UNREADABLE], None), Some(Nft));
        assert_eq!(chosen(&[], &[UNREADABLE], Some(Nft)), Some(Nft));
        assert_eq!(chosen(&[UNREADABLE], &[HINT], Some(Nft)), Some(Legacy));
    }
}
