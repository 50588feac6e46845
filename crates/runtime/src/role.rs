//! The agent's roles, and what each is given.

use std::fmt;
use std::sync::Arc;

use crate::metrics::Metrics;
use crate::state::StateDir;
use crate::status::RoleStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Policy,
    Snat,
    Ipam,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Snat => "snat",
            Self::Ipam => "ipam",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone)]
pub struct RoleContext {
    pub node: String,
    pub state: StateDir,
    pub status: RoleStatus,
    pub metrics: Arc<Metrics>,
}
