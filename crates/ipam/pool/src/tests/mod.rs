mod model;
mod scaling;
mod scenarios;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use fairlead_model::lease::{IpRequest, Owner, Sandbox};
use fairlead_model::pod::{Liveness, Pod};
use fairlead_model::pool_config::{Block, Container, Kind, PoolConfig, Scaling, Subnet};
use fairlead_model::{ObjectName, Uid};

use crate::{AllocationError, Allocations, IpsInUse, LivenessCheck, Pool};

fn ip(host: u8) -> IpAddr {
    IpAddr::from([198, 18, 0, host])
}

fn container(id: &str, kind: Kind, version: i64, blocks: Vec<Block>) -> Arc<Container> {
    let is_v6 = blocks
        .first()
        .is_some_and(|block| block.addresses.start().is_ipv6());
    let address = if is_v6 { "2001:db8::/56" } else { "198.18.0.0/16" }
        .parse()
        .unwrap();
    Arc::new(Container {
        id: id.into(),
        kind,
        version,
        blocks,
        primary: Subnet {
            address,
            gateway: None,
        },
        primary_v6: None,
        node_ip: None,
        mac_address: String::new(),
        status: String::new(),
        subnet_name: String::new(),
        subnet_arm_id: String::new(),
    })
}

fn overlay(id: &str, addresses: RangeInclusive<IpAddr>) -> Arc<Container> {
    container(
        id,
        Kind::Overlay,
        0,
        vec![Block {
            name: None,
            addresses,
        }],
    )
}

fn fixed(containers: impl IntoIterator<Item = Arc<Container>>) -> PoolConfig {
    PoolConfig {
        containers: containers.into_iter().collect(),
        scaling: None,
    }
}

/// Each address is named after its last byte.
fn dynamic(version: i64, hosts: impl IntoIterator<Item = u8>) -> PoolConfig {
    let block = |host: u8| Block {
        name: Some(host.to_string()),
        addresses: ip(host)..=ip(host),
    };
    let scaling = Scaling {
        batch_size: 16,
        request_percent: 50,
        release_percent: 150,
        ..Scaling::default()
    };
    let containers = vec![container(
        "NC",
        Kind::Dynamic,
        version,
        hosts.into_iter().map(block).collect(),
    )];
    PoolConfig {
        containers,
        scaling: Some(scaling),
    }
}

fn ready(config: PoolConfig, waits_for_programming: bool) -> Pool {
    let mut pool = Pool::new(Allocations::default(), BTreeMap::new(), waits_for_programming);
    pool.set_pool_config(config);
    pool.set_pods([]);
    FakeRecord::default().scan(&mut pool, IpsInUse::new(), &[], Instant::now());
    pool
}

fn sandbox(id: &str) -> Sandbox {
    Sandbox {
        container: id.into(),
        interface: String::new(),
    }
}

fn ip_request(id: &str, pod: &str) -> IpRequest {
    IpRequest {
        sandbox: sandbox(id),
        pod: Some(ObjectName::new("shop", pod)),
        desired: Vec::new(),
    }
}

fn take(pool: &mut Pool, id: &str, pod: &str) -> Result<IpAddr, AllocationError> {
    pool.request(&ip_request(id, pod)).map(|leases| leases[0].address)
}

fn pod(name: &str, addresses: &[IpAddr]) -> Pod {
    let planned = Pod::planned(Uid::new(name), ObjectName::new("shop", name), Default::default());
    Pod {
        addresses: addresses.into(),
        ..planned
    }
}

/// A stand-in for the record of sandboxes.
#[derive(Default)]
struct FakeRecord {
    seen_links: BTreeMap<Sandbox, BTreeSet<u32>>,
    existing_links: Vec<u32>,
}

impl FakeRecord {
    fn scan(
        &mut self,
        pool: &mut Pool,
        ips_in_use: IpsInUse,
        existing_links: &[u32],
        now: Instant,
    ) -> Vec<Owner> {
        self.existing_links = existing_links.into();
        let mut before = std::mem::take(&mut self.seen_links);
        for owner in pool.allocations().owners() {
            let mut links = before.remove(&owner.sandbox).unwrap_or_default();
            links.extend(
                owner
                    .addresses
                    .iter()
                    .filter_map(|address| ips_in_use.get(address))
                    .flatten(),
            );
            self.seen_links.insert(owner.sandbox.clone(), links);
        }
        pool.observe(ips_in_use, self, now)
    }
}

impl LivenessCheck for FakeRecord {
    fn liveness(&self, sandbox: &Sandbox) -> Liveness {
        let links = self.links(sandbox);
        match links.iter().any(|link| self.existing_links.contains(link)) {
            true => Liveness::Alive,
            false if links.is_empty() => Liveness::Unknown,
            false => Liveness::Gone,
        }
    }

    fn links(&self, sandbox: &Sandbox) -> BTreeSet<u32> {
        self.seen_links[sandbox].clone()
    }
}
