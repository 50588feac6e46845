//! How the node reaches an address, and whether that way passes our hooks at all.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_netlink::{Bus, Message, Request, Socket, flags};

use crate::Error;
use crate::image::octets;

const GET_LINK: u16 = 18;
const GET_ROUTE: u16 = 26;
const LINK_HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;
const RTN_LOCAL: u8 = 2;
/// The sysctl for each family, and the same switch as an attribute of one bridge.
const BRIDGE_SWITCHES: [(&str, u16); 2] = [("bridge-nf-call-iptables", 36), ("bridge-nf-call-ip6tables", 37)];
const CILIUM_LINK: &str = "cilium_host";

struct Link {
    name: String,
    /// For a bridge, whether it passes each family to netfilter of its own accord.
    bridge: Option<[bool; 2]>,
}

struct Route {
    is_local: bool,
    /// `None` if it goes by a gateway.
    on_link: Option<u32>,
}

pub(crate) struct Datapath(Socket);

impl Datapath {
    pub fn open() -> Result<Self, Error> {
        Socket::open(Bus::Route).map(Self).map_err(|cause| Error::new("open a routing socket", &cause, None))
    }

    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.route(address).is_some_and(|route| route.is_local)
    }

    /// Fails, naming the cause, if traffic between local `pods` can avoid netfilter.
    pub fn check(&mut self, pods: impl Iterator<Item = IpAddr>) -> Result<(), Error> {
        let links = self.0.dump(&Request::one(GET_LINK, flags::DUMP, &[0; LINK_HEADER], |_| {}), link);
        let links = links.map_err(|cause| Error::new("list the network interfaces", &cause, None))?;
        let links: BTreeMap<_, _> = links.into_iter().collect();
        if links.values().any(|link| link.name == CILIUM_LINK) {
            return Err(Error::Bypass(format!(
                "Cilium runs on this node (it has the interface {CILIUM_LINK}), and its eBPF routing bypasses \
                 nftables; let Cilium enforce policy instead"
            )));
        }
        // Without br_netfilter there is no sysctl, and a bridge's own switch does nothing.
        let sysctls = BRIDGE_SWITCHES
            .map(|(name, _)| std::fs::read_to_string(format!("/proc/sys/net/bridge/{name}")).ok());
        let bypasses = |link: &Link, family: usize| {
            link.bridge.is_some_and(|own| {
                sysctls[family].as_ref().is_none_or(|value| value.trim() == "0" && !own[family])
            })
        };
        for pod in pods {
            let family = usize::from(pod.is_ipv6());
            if links.values().any(|link| bypasses(link, family))
                && let Some(link) = self.route(pod).and_then(|route| links.get(&route.on_link?))
                && bypasses(link, family)
            {
                return Err(Error::Bypass(format!(
                    "traffic between pods on the bridge {} bypasses nftables; load the module br_netfilter and set \
                     the sysctl net.bridge.{}=1",
                    link.name, BRIDGE_SWITCHES[family].0
                )));
            }
        }
        Ok(())
    }

    /// `None` if there is no route.
    fn route(&mut self, address: IpAddr) -> Option<Route> {
        let mut header = [0; ROUTE_HEADER];
        (header[0], header[1]) = if address.is_ipv4() { (2, 32) } else { (10, 128) };
        let request =
            Request::one(GET_ROUTE, flags::ACK, &header, |route| _ = route.bytes(1, &octets(address)));
        let mut found = None;
        let read = |message: Message<'_>| {
            let route = message.attributes(ROUTE_HEADER);
            let on_link = route.array(4).map(u32::from_ne_bytes).filter(|_| route.get(5).is_none());
            found = Some(Route { is_local: message.payload.get(7) == Some(&RTN_LOCAL), on_link });
        };
        self.0.request(request, read).ok().and(found)
    }
}

fn link(message: Message<'_>) -> Option<(u32, Link)> {
    let index = u32::from_ne_bytes(*message.payload.get(4..)?.first_chunk()?);
    let link = message.attributes(LINK_HEADER);
    let info = link.nested(18);
    let own_switches = || BRIDGE_SWITCHES.map(|(_, attribute)| info.nested(2).array(attribute) == Some([1]));
    Some((
        index,
        Link { name: link.text(3)?.into(), bridge: (info.text(1) == Some("bridge")).then(own_switches) },
    ))
}
