//! One module for each kind of measure.

mod address;
pub(super) mod api_load;
mod churn;
mod cluster;
mod commands;
pub(super) mod cpu;
mod diff;
mod dns;
pub(super) mod flows;
mod growth;
mod hns;
mod iptables;
mod kernel;
pub(super) mod latency;
pub(super) mod memory;
mod recording;
mod snat;
mod start;
mod tenants;

use clap::ValueEnum;
use fairlead_testkit::MissingPrerequisite;
use serde::{Deserialize, Serialize};

use crate::Context;
use crate::report::Figure;

type Figures = Result<Vec<Figure>, MissingPrerequisite>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Row {
    Memory,
    Start,
    Api,
    Flows,
    Recording,
    Latency,
    Churn,
    Iptables,
    Kernel,
    Events,
    Idle,
    Address,
    Growth,
    Tenants,
    Commands,
    Cluster,
    Snat,
    Dns,
    Hns,
}

impl Row {
    pub(super) fn measure(self, context: &Context<'_>) -> Figures {
        match self {
            Self::Memory => memory::measure(context),
            Self::Start => start::measure(context),
            Self::Api => api_load::measure(context),
            Self::Flows => flows::measure(context),
            Self::Recording => recording::measure(context),
            Self::Latency => latency::measure(context),
            Self::Churn => churn::measure(context),
            Self::Iptables => iptables::measure(context),
            Self::Kernel => kernel::measure(context),
            Self::Events => cpu::per_event(context),
            Self::Idle => cpu::idle(context),
            Self::Address => address::measure(context),
            Self::Growth => growth::measure(context),
            Self::Tenants => tenants::measure(context),
            Self::Commands => commands::measure(context),
            Self::Cluster => cluster::measure(context),
            Self::Snat => snat::measure(context),
            Self::Dns => dns::measure(context),
            Self::Hns => hns::measure(context),
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Memory => "Memory",
            Self::Start => "Start to enforced",
            Self::Api => "Load on the API server",
            Self::Flows => "Cost of a new flow",
            Self::Recording => "Recording flows",
            Self::Latency => "Change to first changed packet",
            Self::Churn => "Change to first changed packet, under churn",
            Self::Iptables => "iptables-nft under churn",
            Self::Kernel => "Kernel memory during a change",
            Self::Events => "CPU per pod event",
            Self::Idle => "Idle CPU",
            Self::Address => "Address request with policy wait",
            Self::Growth => "The agent at ten times one tenant's policies",
            Self::Tenants => "Another namespace beside a large policy",
            Self::Commands => "Commands at ten times the input",
            Self::Cluster => "Flows of a whole cluster",
            Self::Snat => "SNAT beside other rules",
            Self::Dns => "Egress by domain name",
            Self::Hns => "HNS writes and ACLs",
        }
    }

    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) fn can_run_on(self, is_real_server: bool) -> bool {
        match self {
            Self::Memory | Self::Start | Self::Latency | Self::Idle | Self::Address => true,
            Self::Api => is_real_server,
            _ => !is_real_server,
        }
    }

    pub(super) fn server(self, is_real: bool) -> &'static str {
        match self {
            Self::Commands | Self::Snat | Self::Dns => "none",
            Self::Cluster => "stand-in",
            _ if is_real => "kube-apiserver",
            _ => "generator",
        }
    }
}
