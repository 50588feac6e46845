//! The policy role.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::ports::Ports;
use tokio::task::JoinSet;

use crate::RoleContext;
use crate::inputs::Inputs;

#[derive(Clone, Debug)]
pub struct PolicyConfig {
    pub more_node_addresses: BTreeSet<IpAddr>,
    pub allow_to_node: Ports,
    pub peer_coalesce: Duration,
    pub peer_watch_linger: Duration,
    pub resync: Duration,
}

pub(crate) fn spawn(_: &PolicyConfig, _: RoleContext, _: &mut Inputs, _: &mut JoinSet<()>) {}
