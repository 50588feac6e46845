//! Prints the ruleset as text that `nft -f` loads.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use fairlead_model::address::Family;
use fairlead_model::ports::{PortSet, Protocol};
use ipnet::{IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::flow_log::FloodKey;
use super::{End, Hook, LinkKey, Match, Rule, Ruleset, Set, Statement};
use crate::TABLE;
use crate::conntrack::{LEARNED_BIT, TERMINATED_BIT};
use crate::denials::{LOG_BURST, LOG_GROUP, LOGS_PER_SECOND};
use crate::dns::LEARNED_SET_SIZE;
use crate::encode::INVALID_UID;

impl Display for Ruleset {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# The first two lines make one transaction replace the table, whether or not it exists."
        )?;
        writeln!(
            f,
            "add table inet {TABLE}\ndelete table inet {TABLE}\ntable inet {TABLE} {{"
        )?;
        for (name, set) in &self.sets {
            let (keyword, definition, elements) = parts(set);
            self.write_comments(f, name)?;
            writeln!(f, "\t{keyword} {name} {{\n\t\ttype {definition}")?;
            if !elements.is_empty() {
                writeln!(f, "\t\telements = {{ {} }}", elements.join(", "))?;
            }
            writeln!(f, "\t}}")?;
        }
        for (name, chain) in &self.chains {
            self.write_comments(f, name)?;
            writeln!(f, "\tchain {name} {{")?;
            if let Some((hook, priority)) = &chain.hook {
                let hook = match hook {
                    Hook::Prerouting => "prerouting",
                    Hook::Input => "input",
                    Hook::Postrouting => "postrouting",
                    Hook::Ingress(link) => &format!("ingress device {link:?}"),
                    Hook::Egress(link) => &format!("egress device {link:?}"),
                };
                writeln!(
                    f,
                    "\t\ttype filter hook {hook} priority {priority}; policy accept;"
                )?;
            }
            for rule in &chain.rules {
                writeln!(f, "\t\t{rule}")?;
            }
            writeln!(f, "\t}}")?;
        }
        writeln!(f, "}}")
    }
}

impl Ruleset {
    /// Names come from the input, and a line break in one would end the comment.
    fn write_comments(&self, f: &mut Formatter<'_>, object: &str) -> fmt::Result {
        for comment in self.comments.get(object).into_iter().flatten() {
            writeln!(f, "\t# {}", comment.replace(|c| !matches!(c, ' '..='~'), "?"))?;
        }
        Ok(())
    }
}

fn parts(set: &Set) -> (&'static str, String, Vec<String>) {
    fn texts<T>(items: impl IntoIterator<Item = T>, text: impl Fn(T) -> String) -> Vec<String> {
        items.into_iter().map(text).collect()
    }
    let key = |family: &Family| format!("ipv{}_addr", super::ip_version(*family));
    match set {
        Set::Addresses(family, members) => ("set", key(family), texts(members, ToString::to_string)),
        Set::Peers(family, members) => (
            "set",
            format!("{}; flags dynamic", key(family)),
            texts(members, ToString::to_string),
        ),
        Set::Hairpins(family, members) => (
            "set",
            format!("{0} . {0}", key(family)),
            texts(members, |address| format!("{address} . {address}")),
        ),
        Set::Jumps(family, jumps) => (
            "map",
            format!("{} : verdict", key(family)),
            texts(jumps, |(address, to)| format!("{address} : jump {to}")),
        ),
        Set::Cidrs(family, cidrs) => (
            "set",
            format!("{}; flags interval", key(family)),
            texts(cidrs.ranges(), interval),
        ),
        Set::Connections(family) => (
            "set",
            format!(
                "{0} . {0} . inet_service . inet_service; flags dynamic,timeout",
                key(family)
            ),
            Vec::new(),
        ),
        Set::Learned(family) => (
            "set",
            format!(
                "{0} . {0}; size {LEARNED_SET_SIZE}; flags dynamic,timeout",
                key(family)
            ),
            Vec::new(),
        ),
        Set::Flood(set, family) => {
            let key = match set.key() {
                FloodKey::Flow => format!("{0} . {0} . inet_proto . inet_service", key(family)),
                FloodKey::Source => key(family).to_string(),
                FloodKey::Network => format!("{0} . {0}", key(family)),
            };
            let size = set
                .size()
                .map(|size| format!("; size {size}"))
                .unwrap_or_default();
            ("set", format!("{key}{size}; flags dynamic,timeout"), Vec::new())
        }
        Set::LinkSources(link, family, sources) => (
            "set",
            format!("{} . {}", link.type_name(), key(family)),
            texts(sources, |(value, address)| {
                format!("{} . {address}", link.text(*value))
            }),
        ),
        Set::LinkJumps(link, jumps) => (
            "map",
            format!("{} : verdict", link.type_name()),
            texts(jumps, |(value, to)| format!("{} : jump {to}", link.text(*value))),
        ),
        Set::Ports(ports) => (
            "set",
            "inet_service; flags interval".into(),
            vec![ports.to_string()],
        ),
    }
}

/// Prints a range as a CIDR if it is one.
pub(super) fn interval(range: RangeInclusive<IpAddr>) -> String {
    let (first, last) = range.into_inner();
    let cidr = match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => IpSubnets::from(Ipv4Subnets::new(first, last, 0)).next(),
        (IpAddr::V6(first), IpAddr::V6(last)) => IpSubnets::from(Ipv6Subnets::new(first, last, 0)).next(),
        _ => None,
    };
    cidr.filter(|cidr| cidr.broadcast() == last)
        .map_or_else(|| format!("{first}-{last}"), |cidr| cidr.to_string())
}

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for condition in &self.matches {
            write!(f, "{condition} ")?;
        }
        match &self.statement {
            Statement::Accept => f.write_str("accept"),
            Statement::Drop => f.write_str("drop"),
            Statement::Continue => f.write_str("continue"),
            Statement::Log(prefix) => write!(f, "log prefix \"{prefix}\" group {LOG_GROUP}"),
            Statement::Return => f.write_str("return"),
            Statement::Goto(chain) => write!(f, "goto {chain}"),
            Statement::Jump(chain) => write!(f, "jump {chain}"),
            Statement::UpdateConnection(client, family, set, timeout) => {
                let key = connection(*client, *family);
                write!(f, "update @{set} {{ {key} timeout {}s }}", timeout.as_secs())
            }
            Statement::DeleteConnection(client, family, set) => {
                write!(f, "delete @{set} {{ {} }}", connection(*client, *family))
            }
            Statement::Dispatch(end, family, map) => write!(f, "{} vmap @{map}", address(*end, *family)),
            Statement::DispatchLink(link, map) => write!(f, "{link} vmap @{map}"),
            Statement::SetTag(tag) => write!(f, "{} set {}", LinkKey::Tag, LinkKey::Tag.text(*tag)),
        }
    }
}

impl Display for Match {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(end, family, set) => write!(f, "{} @{set}", address(*end, *family)),
            Self::NotAddress(end, family, set) => write!(f, "{} != @{set}", address(*end, *family)),
            Self::Hairpin(family, set) => {
                write!(
                    f,
                    "{} . {} @{set}",
                    address(End::Source, *family),
                    address(End::Destination, *family)
                )
            }
            Self::Learned(server, family, set) => {
                let [pod, learned] = [server.other(), *server].map(|end| address(end, *family));
                write!(f, "{pod} . {learned} @{set}")
            }
            Self::Flow(condition) => write!(f, "{condition}"),
            Self::SetLearnedLabel => write!(f, "ct label set {LEARNED_BIT}"),
            Self::FrameSource(family, set) => write!(f, "{} @{set}", address(End::Source, *family)),
            Self::ToNode => write!(f, "{} 0", LinkKey::Output),
            Self::OtherProtocol => {
                let tests = Protocol::ALL.map(|protocol| format!("meta l4proto != {}", protocol.number()));
                f.write_str(&tests.join(" "))
            }
            Self::Protocol(protocol) => write!(f, "meta l4proto {}", protocol.number()),
            Self::PortRange(end, range) => {
                write!(
                    f,
                    "th {}port {}",
                    letter(*end),
                    PortSet::from_iter([range.clone()])
                )
            }
            Self::PortSet(end, set) => write!(f, "th {}port @{set}", letter(*end)),
            Self::ConnectionMark(mark) => write!(f, "ct mark {mark:#x}"),
            Self::Terminated => write!(f, "ct label {TERMINATED_BIT}"),
            Self::SetTerminated => write!(f, "ct label set {TERMINATED_BIT}"),
            Self::SentByClient(true) => f.write_str("ct direction original"),
            Self::SentByClient(false) => f.write_str("ct direction reply"),
            Self::Connection(family, set) => write!(f, "{} @{set}", connection(End::Source, *family)),
            Self::AnyTcpFlag(flags) => write!(f, "tcp flags & {flags:#x} != 0"),
            Self::LocalSocket => write!(f, "meta skuid != {INVALID_UID}"),
            Self::EstablishedOrRelated => f.write_str("ct state established,related"),
            Self::NewConnection => f.write_str("ct state new"),
            Self::NoSyn => f.write_str("tcp flags & syn == 0"),
            Self::NeighbourDiscovery => f.write_str("meta nfproto ipv6 ip6 hoplimit 255 icmpv6 type 133-136"),
            Self::Mld(types) => {
                write!(
                    f,
                    "meta nfproto ipv6 ip6 hoplimit 1 icmpv6 type {}",
                    types.start()
                )?;
                if types.start() == types.end() {
                    return Ok(());
                }
                write!(f, "-{}", types.end())
            }
            Self::Igmp => f.write_str("meta l4proto 2"),
            Self::Link(link, value) => write!(f, "{link} {}", link.text(*value)),
            Self::HasTag => write!(f, "{} != none", LinkKey::Tag),
            Self::LinkSource(link, family, set) => {
                write!(f, "{link} . {} @{set}", address(End::Source, *family))
            }
            Self::ToBridge => f.write_str("meta oifkind \"bridge\""),
            Self::NotUnicast => f.write_str("meta pkttype != host"),
            // `nft` lists an xtables match so, and cannot load one.
            Self::PhysdevIn(_) => f.write_str("xt match physdev"),
            Self::EtherType(kind) => write!(f, "@ll,96,16 {kind:#x}"),
            Self::Counter => f.write_str("counter"),
            Self::LogLimit => write!(f, "limit rate {LOGS_PER_SECOND}/second burst {LOG_BURST} packets"),
        }
    }
}

impl Display for LinkKey {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Input => "meta iif",
            Self::Output => "meta oif",
            Self::Tag => "meta priority",
        })
    }
}

impl LinkKey {
    fn type_name(self) -> &'static str {
        if self == Self::Tag {
            "classid"
        } else {
            "iface_index"
        }
    }

    fn text(self, value: u32) -> String {
        match self {
            Self::Tag => format!("{:x}:{:x}", value >> 16, value & 0xffff),
            Self::Input | Self::Output => value.to_string(),
        }
    }
}

pub(super) fn address(end: End, family: Family) -> String {
    format!(
        "{} {}addr",
        if family == Family::V4 { "ip" } else { "ip6" },
        letter(end)
    )
}

fn connection(client: End, family: Family) -> String {
    let ends = [client, client.other()];
    let [client_address, server_address] = ends.map(|end| address(end, family));
    let [client_port, server_port] = ends.map(letter);
    format!("{client_address} . {server_address} . th {client_port}port . th {server_port}port")
}

fn letter(end: End) -> char {
    match end {
        End::Source => 's',
        End::Destination => 'd',
    }
}
