//! Detects datapaths on which pods' traffic bypasses our hooks, and looks up routes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::address::Family;
use fairlead_netlink::route::{self, LINK_HEADER, ROUTE_HEADER, RouteHeader};
use fairlead_netlink::{Message, NetlinkFamily, Request, Socket, flags};

use crate::Error;
use crate::state::octets;
use crate::uapi::*;

/// Each family has a sysctl, and the same setting as an attribute of one bridge.
const BRIDGE_SWITCHES: [(&str, u16); 2] = [
    ("bridge-nf-call-iptables", IFLA_BR_NF_CALL_IPTABLES),
    ("bridge-nf-call-ip6tables", IFLA_BR_NF_CALL_IP6TABLES),
];
const CILIUM_LINK: &str = "cilium_host";

/// A way for pods' traffic to avoid our hooks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bypass {
    Cilium,
    Bridge { name: String, family: Family },
}

impl Bypass {
    pub fn cause(&self) -> String {
        match self {
            Self::Cilium => format!(
                "Cilium runs on this node (it has the interface {CILIUM_LINK}), and its eBPF routing bypasses nftables"
            ),
            Self::Bridge { name, .. } => {
                format!("traffic between pods on the bridge {name} bypasses nftables")
            }
        }
    }

    pub fn remedy(&self) -> String {
        match self {
            Self::Cilium => "let Cilium enforce policy instead".into(),
            Self::Bridge { family, .. } => {
                let (sysctl, _) = BRIDGE_SWITCHES[usize::from(*family == Family::V6)];
                format!("load the module br_netfilter and set the sysctl net.bridge.{sysctl}=1")
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Interfaces {
    pub names: Vec<String>,
    /// These are the bypasses that affect the given pods.
    pub of_pods: BTreeSet<Bypass>,
    /// These would be bypasses if every veth on a bridge led to a pod.
    pub of_veth_ports: BTreeSet<Bypass>,
}

struct Links {
    by_index: BTreeMap<u32, Link>,
    sysctls: [Option<String>; 2],
}

impl Links {
    /// Without br_netfilter there is no sysctl, and a bridge's own switch does nothing.
    fn bypass(&self, link: &Link, family: Family) -> Option<Bypass> {
        let own = link.bridge?;
        let switch = usize::from(family == Family::V6);
        let is_off = self.sysctls[switch]
            .as_ref()
            .is_none_or(|value| value.trim() == "0" && !own[switch]);
        if !is_off {
            return None;
        }
        Some(Bypass::Bridge {
            name: link.name.clone(),
            family,
        })
    }
}

struct Link {
    name: String,
    /// For a bridge, this says whether its own setting passes each family to netfilter.
    bridge: Option<[bool; 2]>,
    /// For a veth, this is the link of which it is a port.
    veth_of: Option<u32>,
}

struct Route {
    is_local: bool,
    /// The link is `None` if the route has a gateway.
    on_link: Option<u32>,
}

pub(crate) struct PodNetwork(Socket);

impl PodNetwork {
    pub fn open() -> Result<Self, Error> {
        Socket::open(NetlinkFamily::Route)
            .map(Self)
            .map_err(|cause| Error::new("open a routing socket", &cause, None))
    }

    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.route(address).is_some_and(|route| route.is_local)
    }

    /// Fails, naming the cause, if traffic between local `pods` can avoid netfilter.
    pub fn check(&mut self, pods: impl Iterator<Item = IpAddr>) -> Result<(), Error> {
        let links = self.links()?;
        let bypass = self.bypasses(&links, pods).next();
        bypass.map_or(Ok(()), |bypass| {
            Err(Error::Bypass(format!("{}; {}", bypass.cause(), bypass.remedy())))
        })
    }

    /// Returns the bridges that do not pass this family to netfilter, by their indexes.
    pub fn unfiltered_bridges(&mut self, family: Family) -> Result<BTreeMap<u32, Bypass>, Error> {
        let links = self.links()?;
        let all = links.by_index.iter();
        Ok(all
            .filter_map(|(index, link)| Some((*index, links.bypass(link, family)?)))
            .collect())
    }

    pub fn scan(&mut self, pods: &[IpAddr]) -> Result<Interfaces, Error> {
        let links = self.links()?;
        let masters = links
            .by_index
            .values()
            .filter_map(|link| links.by_index.get(&link.veth_of?));
        Ok(Interfaces {
            names: links.by_index.values().map(|link| link.name.clone()).collect(),
            of_pods: self.bypasses(&links, pods.iter().copied()).collect(),
            of_veth_ports: (masters.flat_map(|link| Family::ALL.map(|family| links.bypass(link, family))))
                .flatten()
                .collect(),
        })
    }

    fn links(&mut self) -> Result<Links, Error> {
        let links = self.0.dump(
            &Request::one(RTM_GETLINK, flags::DUMP, &[0; LINK_HEADER], |_| {}),
            link,
        );
        let links = links.map_err(|cause| Error::new("list the network interfaces", &cause, None))?;
        let read = |(name, _)| std::fs::read_to_string(format!("/proc/sys/net/bridge/{name}")).ok();
        Ok(Links {
            by_index: links.into_iter().collect(),
            sysctls: BRIDGE_SWITCHES.map(read),
        })
    }

    fn bypasses(
        &mut self,
        links: &Links,
        pods: impl Iterator<Item = IpAddr>,
    ) -> impl Iterator<Item = Bypass> {
        let cilium = links
            .by_index
            .values()
            .find(|link| link.name == CILIUM_LINK)
            .map(|_| Bypass::Cilium);
        cilium.into_iter().chain(pods.filter_map(|pod| {
            let bypass = |link| links.bypass(link, Family::of(pod));
            // Most nodes have no such bridge, and are spared a route lookup for each pod.
            links.by_index.values().find_map(bypass)?;
            bypass(links.by_index.get(&self.route(pod)?.on_link?)?)
        }))
    }

    /// Returns `None` if there is no route.
    fn route(&mut self, address: IpAddr) -> Option<Route> {
        let header = RouteHeader::to_host(address).to_bytes();
        let request = Request::one(RTM_GETROUTE, flags::ACK, &header, |route| {
            _ = route.bytes(RTA_DST, &octets(address))
        });
        let mut found = None;
        let read = |message: Message<'_>| {
            let route = message.attributes(ROUTE_HEADER);
            let on_link = route
                .array(RTA_OIF)
                .map(u32::from_ne_bytes)
                .filter(|_| route.get(RTA_GATEWAY).is_none());
            found = Some(Route {
                is_local: RouteHeader::of(message).is_some_and(|header| header.kind == RTN_LOCAL),
                on_link,
            });
        };
        self.0.request(request, read).ok().and(found)
    }
}

fn link(message: Message<'_>) -> Option<(u32, Link)> {
    let index = route::interface_index(message)?;
    let link = message.attributes(LINK_HEADER);
    let info = link.nested(IFLA_LINKINFO);
    let bridge = match info.text(IFLA_INFO_KIND) {
        Some("bridge") => Some(
            BRIDGE_SWITCHES.map(|(_, attribute)| info.nested(IFLA_INFO_DATA).array(attribute) == Some([1])),
        ),
        _ => None,
    };
    let veth_of = link
        .array(IFLA_MASTER)
        .map(u32::from_ne_bytes)
        .filter(|_| info.text(IFLA_INFO_KIND) == Some("veth"));
    Some((
        index,
        Link {
            name: link.text(IFLA_IFNAME)?.into(),
            bridge,
            veth_of,
        },
    ))
}
