//! Asks Azure's wireserver which network container versions are programmed, and which interface is the node's.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fairlead_cns::wireserver::{HostInterface, Wireserver};
use ipnet::IpNet;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Service;
use super::inputs::NodeView;
use super::metrics::Operation;

const INTERFACE_TIMEOUT: Duration = Duration::from_secs(2);
const INTERFACE_RETRY: Duration = Duration::from_secs(10);

/// It asks only while an address waits for the answer.
pub(super) async fn keep_versions(service: &Service) {
    let Some(wireserver) = service.config.wireserver.as_ref().map(Wireserver::new) else {
        return std::future::pending().await;
    };
    loop {
        service
            .store
            .wait_for(|state| state.pool.has_pending_programming())
            .await;
        let versions = wireserver.versions().await;
        service
            .metrics
            .outcome(Operation::Wireserver, versions.as_ref().map(drop));
        if let Ok(versions) = versions {
            service
                .store
                .submit(move |state| state.pool.set_host_versions(&versions));
        }
        sleep(service.config.cns.sync_interval).await;
    }
}

/// The node's own interfaces stand in for the wireserver, so that its silence stops no pod.
pub(super) async fn keep_interface(service: &Service, view: &watch::Receiver<NodeView>) {
    let wireserver = service
        .config
        .wireserver
        .as_ref()
        .map(|at| Wireserver::new(at).with_timeout(INTERFACE_TIMEOUT));
    let mut view = view.clone();
    let mut state = service.store.watch();
    while service.config.listen.is_some() {
        if let Some(wireserver) = &wireserver {
            let interface = wireserver.host_interface().await;
            service
                .metrics
                .outcome(Operation::HostInterface, interface.as_ref().map(drop));
            if let Ok(interface) = interface {
                service.host.send_replace(Some(interface));
                break;
            }
        }
        let named = |state: &super::state::IpamState| -> Vec<_> {
            state
                .pool
                .pool_config()
                .iter()
                .flat_map(|pool_config| &pool_config.containers)
                .filter_map(|it| it.node_ip)
                .collect()
        };
        let by_azure = named(&state.borrow_and_update());
        let addresses = [by_azure.clone(), view.borrow_and_update().node_addresses.clone()].concat();
        // Windows can be slow to list its adapters, and this task also accepts the API's connections.
        let known = *service.host.borrow();
        if let Ok(interface) = spawn_blocking(move || local_interface(&addresses, known)).await {
            service.host.send_replace(Some(interface));
        }
        tokio::select! {
            () = sleep(INTERFACE_RETRY) => {}
            Ok(()) = view.changed() => {}
            true = async { state.wait_for(|state| named(state) != by_azure).await.is_ok() } => {}
        }
    }
    std::future::pending().await
}

/// `azure-vnet` finds the node's interface by this subnet. What is `known` outlasts an absence, since
/// Windows moves the node's address to another adapter when the first pod's network is made.
fn local_interface(node_addresses: &[IpAddr], known: Option<HostInterface>) -> HostInterface {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let found = node_addresses.iter().find_map(|address| {
        let prefix_len = match &interfaces
            .iter()
            .find(|interface| interface.ip() == *address)?
            .addr
        {
            if_addrs::IfAddr::V4(own) => own.prefixlen,
            if_addrs::IfAddr::V6(own) => own.prefixlen,
        };
        HostInterface::in_subnet(*address, IpNet::new(*address, prefix_len).ok()?)
    });
    let address = node_addresses
        .first()
        .copied()
        .unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let found = found.or(known.filter(|known| node_addresses.contains(&known.address)));
    found.unwrap_or(HostInterface {
        address,
        subnet: address.into(),
        gateway: address,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subnet_outlasts_its_interface_for_as_long_as_the_address_is_the_nodes() {
        let [own, other] = [4, 5].map(|host| IpAddr::from([198, 51, 100, host]));
        let subnet = "198.51.100.0/24".parse().unwrap();
        let known = HostInterface::in_subnet(own, subnet);
        assert_eq!(local_interface(&[own], known).subnet, subnet);
        assert_eq!(local_interface(&[other], known).subnet, other.into());
    }
}
