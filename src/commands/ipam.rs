//! The agent's options for the ipam role.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::ValueEnum;
use fairlead_agent::{IpamConfig, PoolSource};
use fairlead_cns::config::{Config, ConfigError};
use fairlead_cns::{api, state, wireserver};

use super::agent::duration;
use super::cni::CniArgs;

const AZURE_WIRESERVER: &str = "168.63.129.16";
const OFF: &str = "off";
const MIN_GRACE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct IpamArgs {
    #[command(flatten)]
    pool: PoolArgs,

    /// Whom to ask whether new addresses are programmed; with off, they are usable at once [default: as
    /// --cns-config says, else Azure's]
    #[arg(long, value_name = "HOST:PORT|off", value_parser = wireserver::check_address)]
    wireserver: Option<String>,

    /// How long a sandbox that no Pod accounts for must show no sign of life before it loses its addresses
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    ipam_grace: Duration,

    /// Where Azure's plugins leave the releases that could not reach the API [default: as --cns-config says]
    #[arg(long, value_name = "DIR")]
    async_delete_dir: Option<PathBuf>,
}

// `doctor` takes these options too.
#[derive(clap::Args)]
pub struct PoolArgs {
    /// Where the pod addresses come from
    #[arg(long, value_enum, value_name = "SOURCE", default_value = "azure")]
    ipam_pool: Pool,

    /// Azure CNS's own configuration: its JSON file, or a ConfigMap that holds it
    #[arg(long, value_name = "FILE")]
    pub cns_config: Option<PathBuf>,

    /// Serve CNS's API here, on loopback only [default: 127.0.0.1:10090; with pod-cidrs, nowhere]
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = loopback)]
    ipam_listen: Option<SocketAddr>,

    /// CNS's azure-endpoints.json [default: where CNS keeps it]
    #[arg(long, value_name = "FILE")]
    cns_endpoints_file: Option<PathBuf>,

    /// The state of azure-vnet, which is only read [default: where azure-vnet keeps it]
    #[arg(long, value_name = "FILE")]
    azure_vnet_file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pool {
    /// The node's NodeNetworkConfig
    Azure,
    /// The Node's spec.podCIDRs; nothing is asked of Azure
    PodCidrs,
}

impl IpamArgs {
    pub fn into_config(self, has_ipam_role: bool, cni: &CniArgs) -> anyhow::Result<IpamConfig> {
        let pool = self.pool;
        pool.check(has_ipam_role)?;
        ensure!(self.ipam_grace >= MIN_GRACE, "--ipam-grace must be at least 1s");
        let mut cns = pool.read_cns_config()?;
        cns.async_delete_path = self.async_delete_dir.unwrap_or(cns.async_delete_path);
        let wireserver = self
            .wireserver
            .or(cns.wireserver.clone())
            .unwrap_or_else(|| AZURE_WIRESERVER.into());
        Ok(IpamConfig {
            pool: pool.pool(),
            listen: pool.listen(),
            wireserver: (pool.is_from_azure() && wireserver != OFF).then_some(wireserver),
            cns,
            endpoints_file: pool.endpoints_file(),
            vnet_file: pool.vnet_file(),
            grace: self.ipam_grace,
            exempt_namespaces: cni.exempt_namespaces(),
            cni_socket: cni.paths.cni_socket.clone(),
        })
    }
}

impl PoolArgs {
    pub fn check(&self, has_ipam_role: bool) -> anyhow::Result<()> {
        ensure!(
            self.cns_config.is_none() || has_ipam_role,
            "--cns-config needs the ipam role"
        );
        ensure!(
            self.cns_config.is_none() || self.is_from_azure(),
            "--cns-config is for --ipam-pool azure"
        );
        Ok(())
    }

    pub fn is_from_azure(&self) -> bool {
        self.ipam_pool == Pool::Azure
    }

    pub fn pool(&self) -> PoolSource {
        if self.is_from_azure() {
            PoolSource::NetworkConfig
        } else {
            PoolSource::PodCidrs
        }
    }

    pub fn read_cns_config(&self) -> Result<Config, ConfigError> {
        Ok(self
            .cns_config
            .as_ref()
            .map(Config::read)
            .transpose()?
            .unwrap_or_default())
    }

    pub fn listen(&self) -> Option<SocketAddr> {
        self.ipam_listen.or(self
            .is_from_azure()
            .then(|| (Ipv4Addr::LOCALHOST, api::DEFAULT_PORT).into()))
    }

    pub fn endpoints_file(&self) -> PathBuf {
        self.cns_endpoints_file
            .clone()
            .unwrap_or_else(state::endpoints_path)
    }

    pub fn vnet_file(&self) -> PathBuf {
        self.azure_vnet_file
            .clone()
            .unwrap_or_else(|| state::VNET_PATH.into())
    }
}

fn loopback(text: &str) -> anyhow::Result<SocketAddr> {
    let address: SocketAddr = text.parse()?;
    ensure!(
        address.ip().is_loopback(),
        "the API has no authentication, so it is served on loopback only"
    );
    Ok(address)
}
