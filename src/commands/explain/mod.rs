//! `fairlead explain`

mod explanation;
mod live;
mod side;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fairlead_manifests::Purpose;
use fairlead_model::address::parse_address;
use fairlead_model::inventory::PortRef;
use fairlead_policy_analysis::Enforcement;
use fairlead_policy_analysis::explain::{Outcome, PortQuery, Query, Resolver, Target};

use self::explanation::Explanation;
use self::live::LiveExplanation;
use super::caveats::Caveats;
use super::input::{self, Input, InputArgs};
use super::node::ToNodeArgs;
use super::unsupported::Unsupported;
use crate::output::{self, Answer, OutputArgs};

const SERVICE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

/// Say whether a connection is allowed, and by which rule or why not
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead explain --from shop/deploy/web --to shop/svc/db --port 5432\n  \
                        fairlead explain -f deploy/ --from shop/web-0 --to 192.0.2.53 --port 53/udp\n  \
                        fairlead explain --from shop/deploy/web --to api.example.com --port 443"
)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// The client: NAMESPACE/POD, NAMESPACE/KIND/NAME (as in shop/deploy/web) or an address
    #[arg(long, value_name = "CLIENT")]
    from: String,

    /// The server: the same, a Service (shop/svc/web) or a domain name, which is not looked up
    #[arg(long, value_name = "SERVER")]
    to: String,

    /// The address of the domain name in --to [default: any public one]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    resolves_to: Option<IpAddr>,

    /// A number or a name, with /tcp (the default), /udp or /sctp [default: a Service's only port]
    #[arg(long, value_parser = parse_port)]
    port: Option<PortQuery>,

    /// The namespace of names, and of manifests, that give none
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// On a node, as root: evaluate the rules that are installed there, not the policies
    #[arg(long, conflicts_with = "allow_to_node")]
    live: bool,

    /// An address of the nodes' DNS cache that is not in 169.254.0.0/16; may repeat
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_address, conflicts_with = "live")]
    node_local_dns: Vec<IpAddr>,

    #[command(flatten)]
    to_node: ToNodeArgs,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let input = match (parse_address(&args.from), parse_address(&args.to)) {
        (Ok(from), Ok(to)) if args.live && !args.input.is_given() => input_for_addresses(args, from, to)?,
        _ => args.input.read(Purpose::Analysis, args.namespace.as_deref())?,
    };
    let snapshot = input::finish(input.reader)?;
    let view = input::cluster_view(&snapshot, args.to_node.ports());
    let enforcement = Enforcement::new(&snapshot.nodes, &snapshot.pods, &snapshot.inventory);
    let resolver = Resolver {
        view: &view,
        nodes: &snapshot.nodes,
        default_namespace: &input.namespace,
        node_local_addresses: &args.node_local_dns,
    };
    let from = resolver.resolve(&args.from).context("--from")?;
    let to = match (
        resolver.resolve_server(&args.to).context("--to")?,
        args.resolves_to,
    ) {
        (Target::Domain(name, _), address) => Target::Domain(name, address),
        (to, None) => to,
        (_, Some(_)) => bail!("--resolves-to needs an outside host's domain name in --to"),
    };
    let query = Query::new(&resolver, &enforcement, from, to)?;
    // Pods that policy cannot tell apart may have different rules installed.
    let every_pod = args.live;
    let routes = query.routes(args.port.as_ref(), every_pod)?;
    if args.live {
        if let Some(name) = routes.external_name {
            bail!("--live needs the address of {name}");
        }
        let explanation = LiveExplanation::new(&routes.all)?;
        Unsupported(&snapshot.unsupported).warn();
        args.output.print(&explanation)?;
        ensure!(
            !explanation.undecided,
            "the node holds a rule that cannot be followed"
        );
        return Ok(Answer::from(explanation.allowed));
    }
    let outcome = Outcome::of(&view, &enforcement, &routes)?;
    let explanation = Explanation::new(&snapshot, &view, [&args.from, &args.to], &routes, &outcome);
    let result = Unsupported(&snapshot.unsupported).after(&explanation);
    args.output.print(&Caveats::of(&[&snapshot]).after(result))?;
    Ok(Answer::from(explanation.allowed))
}

/// The node's rules know only addresses, so the cluster, which may be down, is needed only to follow a Service.
fn input_for_addresses(args: &Args, from: IpAddr, to: IpAddr) -> anyhow::Result<Input> {
    if live::is_local_pod(from, to)? {
        return Ok(Input::default());
    }
    Ok(args.input.read_cluster_within(SERVICE_LOOKUP_TIMEOUT).unwrap_or_else(|error| {
        output::warning(format!(
            "if {to} is a Service's address, give one of its pods' instead; the cluster cannot be asked: {error:#}"
        ));
        Input::default()
    }))
}

fn parse_port(text: &str) -> anyhow::Result<PortQuery> {
    let (port, protocol) = text
        .split_once('/')
        .map_or((text, None), |(port, protocol)| (port, Some(protocol)));
    let port = match port.parse() {
        Ok(number @ 1..) => PortRef::Number(number),
        _ if port.contains(|c: char| c.is_ascii_lowercase()) => PortRef::Name(port.into()),
        _ => bail!("a port is a number from 1 to 65535, or a name"),
    };
    let protocol = protocol
        .map(|protocol| protocol.to_uppercase().parse())
        .transpose()?;
    Ok(PortQuery { port, protocol })
}
