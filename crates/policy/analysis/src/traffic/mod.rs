//! What recorded flows say about policies: which ones would admit them, and which flows a change would break.

mod ends;
mod link;
mod replay;
mod services;
pub mod suggest;
mod verdicts;
mod workloads;

pub use self::ends::Resolver;
pub use self::link::{Destination, Host, Link, NotFound, Place};
pub use self::replay::{BrokenFlow, Replay, unrecorded_namespaces};
pub use self::verdicts::Denial;
