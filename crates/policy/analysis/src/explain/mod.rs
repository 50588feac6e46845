//! The logic of `fairlead explain`, in three steps.
//!
//! [`Resolver`] turns the two names into [`Target`]s. [`Query`] expands those into [`Route`]s, one for
//! each pair of pods and IP family, and follows Services as a node does. [`Outcome`] evaluates them and picks the one to show.

mod destination;
mod endpoints;
mod evaluator;
mod names;
mod outcome;
mod query;
mod target;
mod unknowns;

pub use self::evaluator::EndVerdict;
pub use self::outcome::{InstalledOutcome, Outcome};
pub use self::query::{PortQuery, Query, QueryError, Route, Routes};
pub(crate) use self::target::is_usual_cache_address;
pub use self::target::{ResolveError, Resolver, Target};
