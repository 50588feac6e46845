//! The record of flows that each agent keeps, and the form in which it is served. Nothing here does I/O.

mod answer;
mod flow;
mod merge;
mod record;
mod time;

pub use answer::{Answer, Coverage, FLOWS_ROUTE, Loss, PORT_NAME, Period, Query, STATUS_ROUTE};
pub use flow::{Cause, End, Flow, FlowPort, SeenAt, Verdict};
pub use record::{Filter, NodeState, Record};
pub use time::Timestamp;

/// With the value `true` on a namespace, its allowed flows are recorded too.
pub const RECORD_LABEL: &str = "fairlead/record";
