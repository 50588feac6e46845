//! Options of the agent that have no effect beside the others that it was given.
//!
//! They get a warning and not an error, so that one command line can serve nodes with different roles.

use clap::ArgMatches;
use clap::parser::ValueSource;
use fairlead_agent::{Config, PoolSource, Role};
use fairlead_model::mode::{MODE_LABEL, Mode};

const POLICY: &[&str] = &[
    "node_ip",
    "allow_to_node",
    "mode",
    "audit_namespaces",
    "source_check_exempt_namespaces",
    "trusted_resolvers",
    "dns_grace",
    "beside_npm",
    "npm_grace",
    "peer_coalesce",
    "peer_watch_linger",
    "resync",
];
const SNAT: &[&str] = &["iptables", "dns_ip", "imds_ip"];
const IPAM: &[&str] = &["ipam_pool", "ipam_listen", "ipam_grace"];
const AZURE_POOL: &[&str] = &[
    "wireserver",
    "async_delete_dir",
    "cns_endpoints_file",
    "azure_vnet_file",
];

/// `id` is the name of the option's field.
pub fn is_given(matches: &ArgMatches, id: &str) -> bool {
    matches.value_source(id) == Some(ValueSource::CommandLine)
}

pub fn warn(matches: &ArgMatches, config: &Config) {
    let has = |role| config.roles.contains(&role);
    let has_azure_pool = has(Role::Ipam) && matches!(config.ipam.pool, PoolSource::NetworkConfig);
    let audit = format!("--mode audit, or the Node's label {MODE_LABEL}=audit");
    let requirements: [(&[&str], bool, &str); 11] = [
        (POLICY, has(Role::Policy), "the policy role"),
        (SNAT, has(Role::Snat), "the snat role"),
        (IPAM, has(Role::Ipam), "the ipam role"),
        (AZURE_POOL, has_azure_pool, "the ipam role and --ipam-pool azure"),
        (
            &["async_delete_dir"],
            !has_azure_pool || config.ipam.cns.async_delete,
            "EnableAsyncPodDelete in --cns-config",
        ),
        (
            &["audit_namespaces"],
            config.policy.modes.flag == Mode::Audit,
            &audit,
        ),
        (
            &["npm_grace"],
            config.policy.npm_grace.is_some(),
            "--beside-npm stand-by",
        ),
        (&["peer_coalesce"], cfg!(windows), "Windows"),
        (&["trusted_resolvers", "dns_grace"], !cfg!(windows), "Linux"),
        (
            &["cni_bin_dir", "cni_conf_dir", "host_state_dir"],
            config.cni.install.is_some() || config.cni.remove_from.is_some(),
            "--install-cni",
        ),
        (
            &["cni_exempt_namespaces"],
            config.cni.install.is_some() || has(Role::Ipam),
            "--install-cni or the ipam role",
        ),
    ];
    for (ids, _, requirement) in requirements.into_iter().filter(|(_, is_met, _)| !is_met) {
        let given = ids.iter().filter(|id| is_given(matches, id));
        let flags: Vec<_> = given.map(|id| format!("--{}", id.replace('_', "-"))).collect();
        if !flags.is_empty() {
            tracing::warn!("{}: no effect without {requirement}", flags.join(", "));
        }
    }
}
