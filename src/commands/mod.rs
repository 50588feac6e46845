//! Each subcommand has a module, which parses its arguments and prints its result. The rest are shared.

pub mod agent;
mod causes;
mod caveats;
pub mod check;
pub mod cni;
pub mod compile;
pub mod completions;
mod connections;
mod connections_json;
pub mod diff;
pub mod doctor;
pub mod explain;
mod flow_record;
pub mod flows;
mod input;
mod ipam;
pub mod matrix;
mod node;
pub mod pre_delete;
pub mod snat;
pub mod status;
pub mod suggest;
pub mod test;
pub mod uninstall;
mod unsupported;
mod unused_flags;
