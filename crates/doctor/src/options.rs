//! The agent's options that decide which checks apply.

use std::net::SocketAddr;
use std::path::PathBuf;

use fairlead_cns::config::{Config, ConfigError};
use fairlead_ipam_controller::PoolSource;
use fairlead_k8s::cluster::Permission;
use fairlead_model::ports::Ports;

use crate::IS_LINUX;

pub struct Options {
    /// Without a name, the Node and its pods are not checked.
    pub node: Option<String>,
    pub policy: bool,
    pub snat: bool,
    /// `None` without the ipam role.
    pub ipam: Option<IpamOptions>,
    pub removes_taint: bool,
    pub allow_to_node: Ports,
    pub state_dir: PathBuf,
}

pub struct IpamOptions {
    pub pool: PoolSource,
    pub cns_config_path: Option<PathBuf>,
    /// After an error, the other checks assume CNS's defaults.
    pub cns_config: Result<Config, ConfigError>,
    pub listen: Option<SocketAddr>,
    pub endpoints_file: PathBuf,
    pub vnet_file: PathBuf,
}

/// The roles that the agent would run, including one that CNS's configuration turns on.
#[derive(Clone, Copy)]
pub(crate) struct Roles {
    pub policy: bool,
    pub snat: bool,
    pub ipam: bool,
    /// The ipam role takes its pool from Azure.
    pub replaces_cns: bool,
}

impl Options {
    pub(crate) fn roles(&self) -> Roles {
        let ipam = self.ipam.as_ref();
        Roles {
            policy: self.policy,
            snat: self.snat || (IS_LINUX && ipam.is_some_and(|ipam| ipam.cns().program_snat)),
            ipam: ipam.is_some(),
            replaces_cns: ipam.is_some_and(IpamOptions::is_from_azure),
        }
    }

    /// Returns the RBAC permissions that the agent needs, sorted.
    pub(crate) fn rights(&self) -> Vec<Permission> {
        let roles = self.roles();
        let mut rights = Vec::new();
        if roles.policy {
            rights.extend(Permission::of_policy_role());
        }
        if roles.snat {
            rights.extend(Permission::of_snat_role());
        }
        if let Some(ipam) = &self.ipam {
            rights.extend(Permission::of_ipam_role(
                roles.replaces_cns,
                ipam.cns().subnet_scarcity,
            ));
        }
        if self.removes_taint {
            rights.push(Permission::PATCH_NODE);
        }
        rights.sort();
        rights.dedup();
        rights
    }
}

impl IpamOptions {
    pub(crate) fn is_from_azure(&self) -> bool {
        self.pool == PoolSource::NetworkConfig
    }

    pub(crate) fn cns(&self) -> Config {
        self.cns_config.as_ref().cloned().unwrap_or_default()
    }
}

impl Roles {
    pub fn names(self) -> Vec<&'static str> {
        [("policy", self.policy), ("snat", self.snat), ("ipam", self.ipam)]
            .into_iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(name, _)| name)
            .collect()
    }
}
