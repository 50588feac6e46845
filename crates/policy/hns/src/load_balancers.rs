//! Finds out from HNS's load balancers whether kube-proxy uses direct server return (DSR).
//!
//! Without it, a connection to a Service reaches its backend from the node's address, which every pod admits.
//! `--enable-dsr` decides the flag of each ClusterIP's load balancer. The others follow their Service's
//! `externalTrafficPolicy`, and so prove nothing.

use serde_json::Value;

use crate::hcn::{Hcn, HcnError, ObjectKind};
use crate::{job, json};

const DSR_FLAG: u64 = 1;
/// The load balancer for a health check looks like a ClusterIP's and never has DSR, but each comes with a
/// ClusterIP. This many without the flag are not all health checks.
const SAMPLE_SIZE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectServerReturn {
    Enabled,
    Disabled,
    /// kube-proxy has not made a ClusterIP's load balancer yet.
    NoServices,
}

impl DirectServerReturn {
    pub const PROBLEM: &str = "kube-proxy runs without direct server return, so connections through a Service \
                               come from the node's address, which every pod admits";
    pub const REMEDY: &str =
        "start kube-proxy with --enable-dsr=true, and with the feature gate WinDSR where it is off";

    /// The call blocks.
    pub fn detect(hcn: &dyn Hcn) -> Result<Self, HcnError> {
        let mut without_flag = 0;
        for id in job::list_all(hcn, ObjectKind::LoadBalancer)? {
            let Some(balancer) =
                job::read_if_present(hcn, ObjectKind::LoadBalancer, id)?.filter(is_for_cluster_ip)
            else {
                continue;
            };
            if json::has_flag(&balancer, DSR_FLAG, "EnableDirectServerReturn") {
                return Ok(Self::Enabled);
            }
            without_flag += 1;
            if without_flag == SAMPLE_SIZE {
                break;
            }
        }
        Ok(if without_flag == 0 {
            Self::NoServices
        } else {
            Self::Disabled
        })
    }
}

/// A NodePort has no address, and kube-proxy flags the port mappings of external addresses.
fn is_for_cluster_ip(balancer: &Value) -> bool {
    let is_plain = |mapping: &Value| {
        json::get(mapping, "Flags").is_null()
            || json::number(mapping, "Flags") == Some(0)
            || json::is(mapping, "Flags", "None")
    };
    !json::list(balancer, "FrontendVIPs").is_empty()
        && json::list(balancer, "PortMappings").iter().all(is_plain)
}
