//! `fairlead explain`

mod answer;
mod live;
mod target;

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, bail, ensure};
use fairlead_manifests::Purpose;
use fairlead_model::Uid;
use fairlead_model::address::parse_address;
use fairlead_model::inventory::{PortRef, Service, ServicePort};
use fairlead_model::pod::Pod;
use fairlead_model::ports::{PortName, Protocol};
use fairlead_policy_analysis::{Scene, address_pairs};
use fairlead_policy_engine::{Connection, TrafficPeer};

use self::answer::Explanation;
use self::live::LiveExplanation;
use self::target::{Names, Target};
use super::input::{self, InputArgs, Reading};
use super::node::ToNodeArgs;
use super::unsupported::Unsupported;
use crate::output::{Answer, OutputArgs};
use crate::text;

/// Say whether a connection is allowed, and by which rule or why not
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead explain --from shop/deploy/web --to shop/svc/db --port 5432\n  \
                        fairlead explain -f deploy/ --from shop/web-0 --to 192.0.2.53 --port 53/udp"
)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// The client: NAMESPACE/POD, NAMESPACE/KIND/NAME (as in shop/deploy/web) or an address
    #[arg(long, value_name = "WHO")]
    from: String,

    /// The server: the same, or a Service (shop/svc/web)
    #[arg(long, value_name = "WHOM")]
    to: String,

    /// A number or a name, with /tcp (the default), /udp or /sctp [default: a Service's only port]
    #[arg(long, value_parser = port)]
    port: Option<(PortRef, Option<Protocol>)>,

    /// The namespace of names, and of manifests, that give none
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// On a node, as root: judge by the rules that it really holds, not by the policies
    #[arg(long, conflicts_with = "allow_to_node")]
    live: bool,

    #[command(flatten)]
    to_node: ToNodeArgs,

    #[command(flatten)]
    output: OutputArgs,
}

/// A party with no address chosen yet, and those that it could use.
#[derive(Clone)]
struct Candidate<'a> {
    party: TrafficPeer<'a>,
    addresses: Vec<IpAddr>,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    // The node's rules know only addresses, so two of them need no cluster, which may be down.
    let needs_names = !args.live
        || [&args.from, &args.to]
            .iter()
            .any(|end| parse_address(end).is_err());
    let reading = if needs_names {
        args.input.read(Purpose::Questions, args.namespace.as_deref())?
    } else {
        Reading::default()
    };
    let snapshot = input::finish(reading.reader)?;
    let scene = input::scene(&snapshot, args.to_node.ports());
    let names = Names {
        snapshot: &snapshot,
        scene: &scene,
        namespace: &reading.namespace,
    };
    let (from, to) = (
        names.resolve(&args.from).context("--from")?,
        names.resolve(&args.to).context("--to")?,
    );
    ensure!(
        !matches!(from, Target::Service(..)),
        "--from: a Service sends nothing; name a pod or a workload"
    );

    let mut connections = Vec::new();
    let replica = second_replica(&scene, &from);
    let (mut sources, servers) = (candidates(&from), servers(&scene, &to, args.port.as_ref())?);
    sources.extend(replica.iter().map(|pod| Candidate::of(pod, None)));
    // Pods that policy cannot tell apart may still be on different nodes.
    let keep_all = args.live
        || sources
            .iter()
            .chain(servers.iter().map(|(server, ..)| server))
            .any(Candidate::is_a_node);
    let sources = distinct(&scene, sources.into_iter().map(|source| (source, ())), keep_all);
    for (server, (protocol, port)) in distinct(&scene, servers.into_iter(), keep_all) {
        for (client, ()) in &sources {
            let pairs = address_pairs(&client.addresses, &server.addresses).into_iter();
            for (from, to) in pairs.filter(|pair| pair.0.or(pair.1).is_none_or(|address| to.serves(address)))
            {
                connections.push(Connection {
                    from: client.at(from),
                    to: server.at(to),
                    protocol,
                    port,
                });
            }
        }
    }
    if args.live {
        let explanation = LiveExplanation::new(&connections)?;
        Unsupported(&snapshot.unsupported).warn();
        args.output.print(&explanation)?;
        ensure!(
            !explanation.is_undecided(),
            "the node holds a rule that cannot be followed"
        );
        return Ok(Answer::from(explanation.allowed));
    }
    let explanation = Explanation::new(&snapshot, &scene, [&args.from, &args.to], &to, &connections);
    let explanation = explanation.context("the two ends have no address family in common")?;
    args.output
        .print(&Unsupported(&snapshot.unsupported).after(&explanation))?;
    Ok(Answer::from(explanation.allowed))
}

impl<'a> Candidate<'a> {
    fn of(pod: &'a Pod, address: Option<IpAddr>) -> Self {
        Self {
            party: TrafficPeer::Pod(pod, None),
            addresses: address.map_or_else(|| pod.addresses.to_vec(), |address| vec![address]),
        }
    }

    fn pod(&self) -> Option<&'a Pod> {
        if let TrafficPeer::Pod(pod, _) = self.party {
            Some(pod)
        } else {
            None
        }
    }

    fn is_a_node(&self) -> bool {
        matches!(self.party, TrafficPeer::Node(..)) || self.pod().is_some_and(|pod| pod.host_network)
    }

    fn at(&self, address: Option<IpAddr>) -> TrafficPeer<'a> {
        self.pod()
            .map_or(self.party, |pod| TrafficPeer::Pod(pod, address))
    }
}

fn candidates<'a>(target: &Target<'a>) -> Vec<Candidate<'a>> {
    match *target {
        Target::Pods(ref pods, address) => pods.iter().map(|pod| Candidate::of(pod, address)).collect(),
        Target::Node(name, address) => {
            vec![Candidate {
                party: TrafficPeer::Node(name, address),
                addresses: vec![address],
            }]
        }
        Target::Outside(address) => {
            vec![Candidate {
                party: TrafficPeer::Outside(address),
                addresses: vec![address],
            }]
        }
        Target::Service(..) => Vec::new(),
    }
}

/// A template stands for any number of pods, which are not exempt from each other as one is from itself.
fn second_replica(scene: &Scene<'_>, from: &Target<'_>) -> Option<Pod> {
    let Target::Pods(pods, _) = from else { return None };
    let [pod] = pods[..] else { return None };
    // A StatefulSet has a template for each pod, under that pod's name.
    let mut namesakes = scene
        .inventory
        .workloads
        .iter()
        .filter(|workload| workload.name.name == pod.name);
    let is_template = namesakes.any(|workload| workload.templates.contains(pod));
    is_template.then(|| Pod {
        uid: Uid::new("another replica"),
        ..pod.clone()
    })
}

/// Leaves out pods that are judged as another is. Two of each stay, so that a pod is never paired only
/// with itself; all stay where it matters which node they are on.
fn distinct<'a, T>(
    scene: &Scene<'a>,
    all: impl Iterator<Item = (Candidate<'a>, T)>,
    keep_all: bool,
) -> Vec<(Candidate<'a>, T)> {
    let mut all: Vec<_> = all.collect();
    let mut kept = BTreeSet::new();
    for _ in 0..2 {
        let rest: Vec<_> = all
            .iter()
            .filter_map(|(candidate, _)| candidate.pod())
            .filter(|pod| !kept.contains(&pod.uid))
            .collect();
        kept.extend(scene.distinct(rest).into_iter().map(|pod| &pod.uid));
    }
    all.retain(|(candidate, _)| keep_all || candidate.pod().is_none_or(|pod| kept.contains(&pod.uid)));
    all
}

type Server<'a> = (Candidate<'a>, (Protocol, u16));

fn servers<'a>(
    scene: &Scene<'a>,
    to: &Target<'a>,
    asked: Option<&(PortRef, Option<Protocol>)>,
) -> anyhow::Result<Vec<Server<'a>>> {
    if let Target::Service(service, _) = to {
        let port = service_port(service, asked)?;
        ensure!(
            service.selector.is_some(),
            "the Service {} has no selector; give one of its endpoints' addresses",
            service.name
        );
        let backends = scene.backends(service, port);
        ensure!(
            !backends.is_empty(),
            "no pod is behind port {} of the Service {}",
            port.number,
            service.name
        );
        return Ok(backends
            .into_iter()
            .map(|(pod, number)| (Candidate::of(pod, None), (port.protocol, number)))
            .collect());
    }
    let (port, protocol) = asked.context("--port is needed, such as --port 80/tcp")?;
    let with_port = |server: Candidate<'a>| {
        let found = match port {
            PortRef::Number(number) => Some((protocol.unwrap_or(Protocol::Tcp), *number)),
            PortRef::Name(name) => {
                let is_it =
                    |found: &PortName| *found.name == **name && protocol.is_none_or(|p| p == found.protocol);
                server
                    .pod()?
                    .named_ports
                    .iter()
                    .find(|(found, _)| is_it(found))
                    .map(|(found, number)| (found.protocol, *number))
            }
        };
        Some((server, found?))
    };
    let servers: Vec<_> = candidates(to).into_iter().filter_map(with_port).collect();
    ensure!(
        !servers.is_empty(),
        "--port: the destination has no port of that name"
    );
    Ok(servers)
}

fn service_port<'a>(
    service: &'a Service,
    asked: Option<&(PortRef, Option<Protocol>)>,
) -> anyhow::Result<&'a ServicePort> {
    let is_asked = |port: &&ServicePort| {
        let Some((asked, protocol)) = asked else {
            return service.ports.len() == 1;
        };
        protocol.is_none_or(|protocol| protocol == port.protocol)
            && match asked {
                PortRef::Number(number) => *number == port.number,
                PortRef::Name(name) => port.name.as_ref() == Some(name),
            }
    };
    service
        .ports
        .iter()
        .filter(is_asked)
        .min_by_key(|port| port.protocol)
        .with_context(|| {
            let ports = service
                .ports
                .iter()
                .map(|port| format!("{}/{}", port.number, port.protocol.name().to_lowercase()));
            format!(
                "--port must be one of those of the Service {}: {}",
                service.name,
                text::some_of(ports)
            )
        })
}

fn port(text: &str) -> anyhow::Result<(PortRef, Option<Protocol>)> {
    let (port, protocol) = text
        .split_once('/')
        .map_or((text, None), |(port, protocol)| (port, Some(protocol)));
    let port = match port.parse() {
        Ok(number @ 1..) => PortRef::Number(number),
        _ if port.contains(|c: char| c.is_ascii_lowercase()) => PortRef::Name(port.into()),
        _ => bail!("a port is a number from 1 to 65535, or a name"),
    };
    Ok((
        port,
        protocol
            .map(|protocol| protocol.to_uppercase().parse())
            .transpose()?,
    ))
}
