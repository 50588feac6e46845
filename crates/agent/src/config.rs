//! What the agent is asked to do.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use fairlead_k8s::cluster::Connection;

use crate::{CniConfig, Error, IpamConfig, PolicyConfig, Role, SnatConfig};

#[derive(Clone, Debug)]
pub struct Config {
    pub node: String,
    pub source: Source,
    pub roles: BTreeSet<Role>,
    pub state_dir: PathBuf,
    pub listen: Option<SocketAddr>,
    pub query_address: Option<SocketAddr>,
    pub policy: PolicyConfig,
    pub snat: SnatConfig,
    pub ipam: IpamConfig,
    pub cni: CniConfig,
}

#[derive(Clone, Debug)]
pub enum Source {
    Cluster(Connection),
    Manifests(Vec<PathBuf>),
}

impl Config {
    pub(crate) fn check_platform(&self) -> Result<(), Error> {
        for &role in &self.roles {
            let reason = match role {
                Role::Policy | Role::Ipam if !cfg!(any(windows, target_os = "linux")) => {
                    "runs only on Linux and Windows"
                }
                Role::Snat if !cfg!(target_os = "linux") => "needs iptables, and runs only on Linux",
                Role::Policy | Role::Snat | Role::Ipam => continue,
            };
            return Err(Error::Unsupported { role, reason });
        }
        Ok(())
    }
}
