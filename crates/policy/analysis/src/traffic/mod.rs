//! What recorded flows say about policies: which ones would admit them, and which flows a change would break.

mod ends;
mod replay;
pub mod suggest;
mod verdicts;

pub use self::ends::{Host, Link, NotFound, Place, Resolver};
pub use self::replay::{BrokenFlow, Replay, unrecorded_namespaces};
pub use self::verdicts::Denial;
