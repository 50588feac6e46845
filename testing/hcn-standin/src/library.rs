//! The DLL as one process sees it: its handles, and calls that block. Free of Windows types.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use crate::call::{Call, Finished, Object, Verb};
use crate::faults::{Effect, effects_on};
use crate::journal::Journal;
use crate::node::Entry;
use crate::service::serve;

const HANG_POLL: Duration = Duration::from_millis(20);

pub struct Library {
    state: Mutex<State>,
}

struct State {
    journal: Journal,
    handles: BTreeMap<usize, (Object, String)>,
    /// Numbers are never reused, so a handle that is used after its close is always noticed.
    last_handle: usize,
}

pub enum Target {
    All,
    Id(String),
    Handle(usize),
}

/// What a call returns, and what it leaves in its out-parameters.
#[derive(Debug, Default)]
pub struct Returned {
    pub hresult: u32,
    pub reply: Option<String>,
    pub handle: Option<usize>,
    pub error_record: Option<String>,
}

enum Attempt {
    Returned(Returned),
    Stalled(Duration),
}

impl Library {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let state = State {
            journal: Journal::open(dir)?,
            handles: BTreeMap::new(),
            last_handle: 0,
        };
        Ok(Self {
            state: Mutex::new(state),
        })
    }

    pub fn call(&self, verb: Verb, object: Object, target: Target, input: String) -> io::Result<Returned> {
        let handle_kind = if verb == Verb::Create {
            Object::Network
        } else {
            object
        };
        let id = match &target {
            Target::All => None,
            Target::Id(id) => Some(id.clone()),
            Target::Handle(handle) => self
                .state()
                .handles
                .get(handle)
                .filter(|(kind, _)| *kind == handle_kind)
                .map(|(_, id)| id.clone()),
        };
        let call = Call {
            verb,
            object,
            id,
            input,
        };
        let mut may_stall = true;
        loop {
            match self.attempt(&call, &target, may_stall)? {
                Attempt::Returned(returned) => return Ok(returned),
                Attempt::Stalled(delay) => self.wait_out_delays(&call, delay)?,
            }
            may_stall = false;
        }
    }

    fn attempt(&self, call: &Call, target: &Target, may_stall: bool) -> io::Result<Attempt> {
        let State {
            journal,
            handles,
            last_handle,
        } = &mut *self.state();
        journal.transact(|node, _| {
            let delays = effects_on(&node.faults, call).filter_map(|effect| match effect {
                Effect::Delay(delay) => Some(delay),
                other => (other == Effect::Hang).then_some(Duration::ZERO),
            });
            if let Some(delay) = delays.max().filter(|_| may_stall) {
                return (Attempt::Stalled(delay), vec![Entry::Stalled(call.clone())]);
            }
            let outcome = serve(node, call);
            let mut returned = Returned::default();
            let opened = if call.verb == Verb::Open {
                &call.id
            } else {
                &outcome.created
            };
            match (&outcome.failure, opened, target) {
                (Some(failure), _, _) => {
                    returned.hresult = if outcome.feigns_success { 0 } else { failure.code };
                    returned.error_record = Some(failure.record());
                }
                (None, Some(id), _) => {
                    *last_handle += 1;
                    handles.insert(*last_handle, (call.object, id.clone()));
                    returned.handle = Some(*last_handle);
                }
                (None, _, Target::Handle(handle)) if call.verb == Verb::Close => drop(handles.remove(handle)),
                (None, _, _) => returned.reply = outcome.reply.map(|reply| reply.to_string()),
            }
            let finished = Finished {
                call: call.clone(),
                failure: outcome.failure,
                open_handles: handles.len(),
            };
            (
                Attempt::Returned(returned),
                outcome
                    .change
                    .into_iter()
                    .chain([Entry::Finished(finished)])
                    .collect(),
            )
        })
    }

    /// Holds no lock meanwhile, so that other calls go on.
    fn wait_out_delays(&self, call: &Call, delay: Duration) -> io::Result<()> {
        thread::sleep(delay);
        while self.hangs(call)? {
            thread::sleep(HANG_POLL);
        }
        Ok(())
    }

    fn hangs(&self, call: &Call) -> io::Result<bool> {
        self.state()
            .journal
            .transact(|node, _| (effects_on(&node.faults, call).any(|e| e == Effect::Hang), vec![]))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{DEGRADED, INVALID_HANDLE};
    use crate::faults::Fault;
    use crate::fixtures::{ENDPOINT, node, query};

    fn library(dir: &Path) -> Library {
        let library = Library::open(dir).unwrap();
        put(&library, Entry::Endpoint(node([]).endpoints[ENDPOINT].clone()));
        library
    }

    fn put(library: &Library, entry: Entry) {
        library
            .state()
            .journal
            .transact(|_, _| ((), vec![entry]))
            .unwrap();
    }

    fn last_entry(library: &Library) -> Entry {
        library
            .state()
            .journal
            .transact(|_, history| (history.last().unwrap().clone(), vec![]))
            .unwrap()
    }

    fn call(library: &Library, verb: Verb, target: Target) -> Returned {
        library
            .call(verb, Object::Endpoint, target, query("".into()))
            .unwrap()
    }

    fn open(library: &Library) -> Returned {
        call(library, Verb::Open, Target::Id(ENDPOINT.into()))
    }

    #[test]
    fn a_handle_is_counted_while_open_and_useless_afterwards() {
        let dir = tempfile::tempdir().unwrap();
        let library = library(dir.path());
        let handle = open(&library).handle.unwrap();
        assert!(
            call(&library, Verb::Query, Target::Handle(handle))
                .reply
                .unwrap()
                .contains(ENDPOINT)
        );
        let as_network = library.call(
            Verb::Close,
            Object::Network,
            Target::Handle(handle),
            String::new(),
        );
        assert_eq!(as_network.unwrap().hresult, INVALID_HANDLE);
        assert!(matches!(
            last_entry(&library),
            Entry::Finished(Finished { open_handles: 1, .. })
        ));

        assert_eq!(call(&library, Verb::Close, Target::Handle(handle)).hresult, 0);
        assert!(matches!(
            last_entry(&library),
            Entry::Finished(Finished { open_handles: 0, .. })
        ));
        assert_eq!(
            call(&library, Verb::Query, Target::Handle(handle)).hresult,
            INVALID_HANDLE
        );
    }

    #[test]
    fn an_error_record_can_come_beside_success() {
        let dir = tempfile::tempdir().unwrap();
        let library = library(dir.path());
        put(
            &library,
            Entry::Faults(vec![Fault::everywhere(Effect::FailInRecordOnly(DEGRADED))]),
        );
        let returned = open(&library);
        assert_eq!((returned.hresult, returned.handle), (0, None));
        assert!(
            returned
                .error_record
                .unwrap()
                .contains(&format!("\"ErrorCode\":{DEGRADED}"))
        );
    }

    #[test]
    fn a_hung_call_holds_up_no_other_and_ends_with_its_fault() {
        let dir = tempfile::tempdir().unwrap();
        let library = library(dir.path());
        put(
            &library,
            Entry::Faults(vec![Fault::on_all(Verb::Open, Effect::Hang)]),
        );
        thread::scope(|scope| {
            let hung = scope.spawn(|| open(&library));
            while !hung.is_finished() && !matches!(last_entry(&library), Entry::Stalled(_)) {
                thread::sleep(HANG_POLL);
            }
            let listing = call(&library, Verb::Enumerate, Target::All);
            let was_hung = !hung.is_finished();
            put(&library, Entry::Faults(vec![]));
            assert_eq!(listing.reply, Some(format!("[\"{ENDPOINT}\"]")));
            assert!(was_hung && hung.join().unwrap().handle.is_some());
        });
    }
}
