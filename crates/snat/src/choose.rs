//! Which back end the node uses, judged by the chains that others have made.

use std::fmt;

use serde::{Serialize, Serializer};

use super::{CHAIN, CNI_CHAIN, TABLE};
use fairlead_iptables::{Backend, Error};

const HINT_TABLE: &str = "mangle";
/// Tables and chains that give a node's back end away, the most telling first.
const SIGNS: [(&str, &str); 6] = [
    (HINT_TABLE, "KUBE-IPTABLES-HINT"),
    (HINT_TABLE, "KUBE-KUBELET-CANARY"),
    (HINT_TABLE, "KUBE-PROXY-CANARY"),
    (TABLE, "KUBE-POSTROUTING"),
    (TABLE, "KUBE-SERVICES"),
    (TABLE, CNI_CHAIN),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Choice {
    pub backend: Backend,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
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

/// At boot there may be no sign yet. Rules work in either back end, so we guess rather than wait.
pub(super) fn choose(node: &impl Node, last: Option<Backend>) -> Result<Choice, Error> {
    let mut survey = Survey::default();
    for (table, chain) in SIGNS {
        let holds_sign = |&backend: &Backend| survey.ask(backend, || node.has_chain(backend, table, chain));
        if let Some(backend) = Backend::ALL.into_iter().find(holds_sign) {
            return Ok(Choice {
                backend,
                reason: Reason::HoldsChain(chain),
            });
        }
        // A kernel may lack nft for good. Legacy is unreadable only while its lock is held, and is
        // then not to be left for a weaker sign.
        if !survey.can_read(Backend::Legacy) {
            break;
        }
    }
    let holds_jump = |&backend: &Backend| survey.ask(backend, || node.has_our_jump(backend));
    let with_jump: Vec<Backend> = Backend::ALL.into_iter().filter(holds_jump).collect();
    let last = last.filter(|&backend| survey.can_read(backend));
    match (survey.failures.into_iter().next(), with_jump.as_slice(), last) {
        (None, &[backend], _) => Ok(Choice {
            backend,
            reason: Reason::HoldsOurJump,
        }),
        (_, _, Some(backend)) => Ok(Choice {
            backend,
            reason: Reason::UsedLast,
        }),
        // The signs may all be in the back end that we could not read.
        (Some((_, error)), ..) => Err(error),
        (None, ..) => Ok(Choice {
            backend: Backend::Nft,
            reason: Reason::Default,
        }),
    }
}

/// Stops asking a back end after its first failure, since each may cost a wait for the lock.
#[derive(Default)]
struct Survey {
    failures: Vec<(Backend, Error)>,
}

impl Survey {
    fn can_read(&self, backend: Backend) -> bool {
        self.failures.iter().all(|(failed, _)| *failed != backend)
    }

    fn ask(&mut self, backend: Backend, question: impl FnOnce() -> Result<bool, Error>) -> bool {
        self.can_read(backend) && question().map_err(|error| self.failures.push((backend, error))) == Ok(true)
    }
}

impl fmt::Display for Reason {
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

impl Serialize for Reason {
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
    struct Holding<'a>(&'a [&'a str], &'a [&'a str]);

    impl Node for Holding<'_> {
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
        choose(&Holding(nft, legacy), last)
            .ok()
            .map(|choice| choice.backend)
    }

    #[test]
    fn the_most_telling_sign_wins() {
        assert_eq!(chosen(&["KUBE-SERVICES", JUMP], &[HINT], Some(Nft)), Some(Legacy));
        assert_eq!(
            chosen(&["KUBE-PROXY-CANARY"], &["SWIFT", JUMP], Some(Legacy)),
            Some(Nft)
        );
        assert_eq!(chosen(&[JUMP], &["SWIFT"], None), Some(Legacy));
        assert_eq!(chosen(&[HINT], &[HINT], Some(Legacy)), Some(Nft));
    }

    #[test]
    fn with_no_sign_the_rules_stay_where_they_are_or_were() {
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
