//! What a back end is given and what it reports. It names no nftables or HNS type.

mod contract;

pub use self::contract::{
    Channels, Config, Confirmation, Context, Denial, Event, InitialRulesRequest, Request, RestoredPlan,
    Status,
};
