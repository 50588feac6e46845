//! The record of flows that each agent keeps, and the merging of several. Nothing here does I/O.

mod answer;
mod flow;
mod follow;
mod merge;
mod node_record;
mod outages;
mod record;
mod time;
mod workload;

pub use answer::{Answer, Coverage, FLOWS_ROUTE, InvalidQuery, Loss, NOT_ON_WINDOWS, Period, Query};
pub use flow::{Cause, End, Flow, FlowPort, SeenAt, Verdict};
pub use follow::Follower;
pub use merge::FlowMerger;
pub use node_record::{MAX_FLOWS, NAMING_PERIOD, NodeRecord, take_turns};
pub use outages::{Downtime, Outage};
pub use record::{Filter, NodeState, Record};
pub use time::Timestamp;

/// With the value `true` on a namespace, its allowed flows are recorded too.
pub const RECORD_LABEL: &str = "fairlead/record";
