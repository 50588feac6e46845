//! The thread that owns the flow record, answers queries and saves it. The control loop never waits for it.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use fairlead_policy_flows::{
    Answer, End, Flow, NAMING_PERIOD, NodeRecord, Period, Query, Timestamp, Verdict,
};
use fairlead_runtime::state::{self, StateFile};
use fairlead_runtime::{RoleContext, metrics};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::oneshot;

pub const FILE: &str = state::FLOWS_FILE;
const VERSION: u64 = 1;
/// A crash loses the flows since the last save, and the record then shows that time as a gap.
const SAVE_INTERVAL: Duration = Duration::from_secs(5 * 60);

pub(super) enum Message {
    Add {
        /// One whose connections were found open comes with the time of their last packet.
        flows: Vec<(Flow, Option<Timestamp>)>,
        lost: Vec<([Option<Arc<str>>; 2], u64)>,
        time: Timestamp,
        in_flight: Arc<()>,
    },
    Name {
        address: IpAddr,
        end: End,
        owned: Period,
    },
    /// Gives the recorded namespaces, or why nothing is recorded.
    Cover(Result<BTreeSet<Arc<str>>, String>, Timestamp),
    Query(Query, oneshot::Sender<Answer>),
    Stop,
}

#[derive(Clone)]
pub struct FlowReader(mpsc::Sender<Message>);

impl FlowReader {
    /// Returns `None` once the agent is stopping.
    pub async fn answer(&self, query: Query) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Message::Query(query, reply)).ok()?;
        answer.await.ok()
    }
}

/// Reads the record that an agent last saved in this state directory.
pub fn read_saved(state_dir: &Path) -> io::Result<Answer> {
    let mut saved: Answer = state::read(&state_dir.join(FILE), VERSION)?;
    saved.not_recording = Some("no agent answers, so this is the record as it was last saved".into());
    for coverage in saved.recorded.values_mut() {
        coverage.ongoing = false;
    }
    Ok(saved)
}

/// Dropping it saves the record.
pub(super) struct Store {
    messages: mpsc::Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

impl Store {
    pub fn open(context: &RoleContext, not_recording: &str) -> Self {
        let (messages, receiver) = mpsc::channel();
        let context = context.clone();
        let not_recording = Some(not_recording.into());
        let metrics = FlowMetrics::new(&context.metrics);
        let run = move || {
            let (file, saved) = context.state.open(FILE, VERSION);
            let worker = Worker {
                record: saved.map(NodeRecord::restore).unwrap_or_default(),
                file,
                node: context.node,
                not_recording,
                metrics,
                is_covering: false,
                is_unsaved: false,
            };
            worker.run(&receiver);
        };
        let thread = thread::Builder::new().name("flow-record".into()).spawn(run);
        let thread = thread.inspect_err(|error| tracing::error!(%error, "flows are not recorded"));
        Self {
            messages,
            thread: thread.ok(),
        }
    }

    pub fn send(&self, message: Message) {
        _ = self.messages.send(message);
    }

    pub fn reader(&self) -> FlowReader {
        FlowReader(self.messages.clone())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.send(Message::Stop);
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

struct Worker {
    record: NodeRecord,
    file: StateFile<Answer>,
    node: String,
    not_recording: Option<String>,
    metrics: FlowMetrics,
    /// Some namespace is recorded, so the saved periods fall behind even with no traffic.
    is_covering: bool,
    is_unsaved: bool,
}

impl Worker {
    fn run(mut self, messages: &mpsc::Receiver<Message>) {
        let mut next_advance = Instant::now();
        let mut next_save = Instant::now() + NAMING_PERIOD;
        loop {
            let now = Instant::now();
            if next_advance <= now {
                next_advance = now + NAMING_PERIOD / 2;
                self.record.advance(SystemTime::now().into());
            }
            if next_save <= now && self.save() {
                next_save = now + SAVE_INTERVAL;
            }
            self.metrics.lost.inc_by(self.record.take_lost());
            metrics::set(&self.metrics.flows, self.record.rows());
            match messages.recv_timeout(next_advance - now) {
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => break,
                Ok(message) => self.handle(message),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        self.save();
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Add {
                flows,
                lost,
                time,
                in_flight,
            } => {
                self.is_unsaved = true;
                for (flow, listed) in flows {
                    let verdict = [("verdict", flow.verdict.name())];
                    let new = if listed.is_some() { 0 } else { flow.count };
                    self.metrics.recorded.get_or_create(&verdict).inc_by(new);
                    self.record.add(flow, listed);
                }
                for (namespaces, count) in lost {
                    self.record
                        .lose(namespaces.each_ref().map(Option::as_deref), count, time);
                }
                drop(in_flight);
            }
            Message::Name { address, end, owned } => {
                self.is_unsaved = true;
                self.record.name(address, end, owned);
            }
            Message::Cover(coverage, time) => {
                self.not_recording = coverage.as_ref().err().cloned();
                let namespaces = coverage.unwrap_or_default();
                self.is_unsaved |= self.is_covering;
                self.is_covering = !namespaces.is_empty();
                self.record.cover(&namespaces, time);
            }
            Message::Query(query, reply) => {
                if !reply.is_closed() {
                    _ = reply.send(self.answer(&query));
                }
            }
            Message::Stop => {}
        }
    }

    fn answer(&mut self, query: &Query) -> Answer {
        Answer {
            node: self.node.clone(),
            os: std::env::consts::OS.into(),
            not_recording: self.not_recording.clone(),
            ..self.record.answer(query, SystemTime::now().into())
        }
    }

    /// Returns whether there was anything to save.
    fn save(&mut self) -> bool {
        let is_due = self.is_unsaved || self.is_covering;
        if is_due {
            let all = self.answer(&Query::default());
            self.is_unsaved = !self.file.save(&all);
        }
        is_due
    }
}

struct FlowMetrics {
    recorded: metrics::Labelled<Counter>,
    lost: Counter,
    flows: Gauge,
}

impl FlowMetrics {
    fn new(metrics: &metrics::Metrics) -> Self {
        let registered = Self {
            recorded: metrics.register(
                "flows_recorded",
                "New connections that were added to the flow record",
            ),
            lost: metrics.register("flows_lost", "Connections that the flow record had no room for"),
            flows: metrics.register("flow_record_entries", "Entries in the flow record"),
        };
        // A counter must be seen at zero for its first increase to show.
        for verdict in [Verdict::Allowed, Verdict::WouldDeny, Verdict::Denied] {
            registered
                .recorded
                .get_or_create(&[("verdict", verdict.name())])
                .inc_by(0);
        }
        registered
    }
}
