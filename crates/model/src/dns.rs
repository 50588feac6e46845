//! How the cluster's DNS pods are recognised, and the port that they listen on.

use crate::labels::Labels;
use crate::pod::{Lifecycle, Pod};
use crate::ports::{PortName, Protocol};
use crate::{ObjectName, Uid};

pub const PORT: u16 = 53;
pub const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];
/// Any tenant can give a pod the label, but only an administrator can put it in this namespace.
pub const NAMESPACE: &str = "kube-system";
/// The name of their Service.
pub const SERVICE: &str = "kube-dns";
const LABEL: &str = "k8s-app";
const APPS: [&str; 2] = ["kube-dns", "coredns"];

/// Selects the DNS pods of [`NAMESPACE`] in a request to the API server.
pub fn label_selector() -> String {
    format!("{LABEL} in ({})", APPS.join(","))
}

pub fn is_server(pod: &Pod) -> bool {
    &*pod.name.namespace == NAMESPACE
        && pod.lifecycle != Lifecycle::Finished
        && pod.labels.get(LABEL).is_some_and(|app| APPS.contains(&app))
}

/// Returns the port on which a DNS pod answers. It need not be 53, since its Service translates.
pub fn port_of(server: &Pod, protocol: Protocol) -> u16 {
    let declared = |protocol| {
        let ports = server.named_ports.iter();
        ports.filter(move |(name, _)| name.protocol == protocol)
    };
    let named_dns =
        |protocol| declared(protocol).find(|(name, _)| matches!(&*name.name, "dns" | "dns-udp" | "dns-tcp"));
    // Its other TCP ports are for metrics and probes, but it serves only DNS over UDP.
    named_dns(protocol)
        .or_else(|| named_dns(Protocol::Udp))
        .or_else(|| declared(Protocol::Udp).next())
        .map_or(PORT, |(_, number)| *number)
}

/// The DNS pod that kubeadm and the managed services run, without an IP address.
pub fn standard_server() -> Pod {
    let port = |name: &str, protocol| {
        let name = name.into();
        (PortName { name, protocol }, PORT)
    };
    Pod {
        named_ports: [port("dns", Protocol::Udp), port("dns-tcp", Protocol::Tcp)].into(),
        ..Pod::planned(
            Uid::new("the standard DNS pod"),
            ObjectName::new(NAMESPACE, "coredns"),
            Labels::from_iter([(LABEL, APPS[0])]),
        )
    }
}
