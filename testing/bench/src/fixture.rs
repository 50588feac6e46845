//! A node with its server, and the pods between which verdicts are checked.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use fairlead_testkit::cns::{network_config, overlay_container};
use fairlead_testkit::pods::{
    Host, Outcome, PodNetwork, Topology, Traffic, assert_answered, assert_dropped, send,
};
use fairlead_testkit::{Agent, AgentSpec, MissingPrerequisite, Netns, TIMEOUT, tool, wait_until};

use crate::generator::Generator;
use crate::load::{self, Load, OPEN_PORT, Object};
use crate::server::Server;

pub struct Fixture {
    pub api: Server,
    load: Mutex<Option<Load>>,
    pub fairlead: PathBuf,
    pub spec: AgentSpec,
    pub hosts: Hosts,
}

/// The probe pods of a [`Load`], on a network.
pub struct Hosts {
    pub server: Host,
    pub client: Host,
    pub peer: Host,
    pub stranger: Host,
    pub network: PodNetwork,
}

impl Hosts {
    pub fn new() -> Result<Self, MissingPrerequisite> {
        tool("nft")?;
        let network = PodNetwork::new(Topology::Routed)?;
        let local = |address: Ipv4Addr| network.pod_at(&[&address.to_string()]);
        let remote = |address: Ipv4Addr| network.remote_at(&[&address.to_string()]);
        let server = local(load::SERVER);
        let client = local(load::CLIENT);
        Ok(Self {
            server,
            client,
            peer: remote(load::PEER),
            stranger: remote(load::STRANGER),
            network,
        })
    }

    pub fn node(&self) -> &Netns {
        self.network.node.netns()
    }

    /// Returns the UDP flows that every load decides alike: client, server, port, and whether it is allowed.
    pub fn verdicts(&self) -> [(&Host, &Host, u16, bool); 6] {
        let Self {
            server,
            client,
            peer,
            stranger,
            ..
        } = self;
        [
            (stranger, server, OPEN_PORT, false),
            (client, stranger, OPEN_PORT, false),
            (client, server, OPEN_PORT, true),
            (client, server, OPEN_PORT + 1, false),
            (peer, server, OPEN_PORT, true),
            (peer, server, OPEN_PORT + 1, false),
        ]
    }
}

impl Fixture {
    /// Starts a node whose server holds no load yet.
    pub fn empty(fairlead: &Path, is_real: bool) -> Result<Self, MissingPrerequisite> {
        let hosts = Hosts::new()?;
        let api = Server::start(hosts.node(), is_real)?;
        Ok(Self {
            fairlead: fairlead.into(),
            spec: AgentSpec::new(hosts.node(), fairlead).kubeconfig(api.kubeconfig()),
            api,
            load: Mutex::default(),
            hosts,
        })
    }

    /// Puts this load on the server, in place of any other. No agent may be watching.
    pub fn set_load(&self, load: Load) {
        match self
            .load
            .lock()
            .expect("no earlier filling has failed")
            .replace(load)
        {
            None => self.api.fill(load),
            Some(old) if old != load => self.api.replace_load(old, load),
            Some(_) => {}
        }
    }

    pub fn load(&self) -> Load {
        self.current_load().expect("the server holds a load")
    }

    pub fn current_load(&self) -> Option<Load> {
        *self.load.lock().expect("no filling has failed")
    }

    /// Starts an agent on a clean node, waits until it is ready, and checks its verdicts.
    pub fn start(&self) -> Agent {
        self.start_as(&self.spec)
    }

    /// Like [`Self::start`], with every role. The IP pool does not overlap the load's addresses.
    pub fn start_with_all_roles(&self) -> Agent {
        let mut container = overlay_container("NC-1", "198.19.254.0/24");
        container["subnetAddressSpace"] = "198.18.0.0/15".into();
        self.api.put_network_config(network_config(&[container]));
        self.start_as(
            &self
                .spec
                .clone()
                .roles("policy,snat,ipam")
                .flag("--iptables", "nft"),
        )
    }

    fn start_as(&self, spec: &AgentSpec) -> Agent {
        self.clean();
        let agent = spec.start();
        agent.wait_ready();
        self.check_verdicts();
        agent
    }

    /// Removes what an agent leaves behind.
    pub fn clean(&self) {
        self.hosts.node().run("nft flush ruleset");
        let _ = fs::remove_dir_all(self.spec.state_dir());
    }

    pub fn check_verdicts(&self) {
        for (from, to, port, is_allowed) in self.hosts.verdicts() {
            let probes = from.probes(to, Traffic::Udp(port));
            if is_allowed {
                assert_answered(&probes)
            } else {
                assert_dropped(&probes)
            }
        }
    }

    /// Returns once the agent has applied an edit that came after all earlier changes of its kind.
    pub fn catch_up(&self, edit: Edit) {
        let probes = self
            .hosts
            .stranger
            .probes(&self.hosts.server, Traffic::Udp(OPEN_PORT));
        for (admits_stranger, outcome) in [(true, Outcome::Answered), (false, Outcome::Dropped)] {
            self.api.update(edit.object(self.load(), admits_stranger));
            wait_until("the agent to catch up", TIMEOUT, || send(&probes) == [outcome]);
        }
    }

    /// Panics on the real server.
    pub fn generator(&self) -> &Generator {
        match &self.api {
            Server::Generated(generator) => generator,
            Server::Real(_) => panic!("this row needs the generator"),
        }
    }
}

/// A way to let the stranger in, and to shut it out again.
#[derive(Clone, Copy)]
pub enum Edit {
    Policy,
    PeerLabel,
    /// No policy selects the server any more.
    ServerLabel,
}

impl Edit {
    /// Returns an edit of a pod that every agent must watch under this load.
    pub fn of_a_pod(load: Load) -> Self {
        if load.cidr_only {
            Self::ServerLabel
        } else {
            Self::PeerLabel
        }
    }

    pub fn object(self, load: Load, admits_stranger: bool) -> Object {
        let app = if admits_stranger { "client" } else { "stranger" };
        match self {
            Self::Policy => load.server_policy(admits_stranger),
            Self::PeerLabel => load::probe_pod("stranger", app, "node-0", load::STRANGER),
            Self::ServerLabel => {
                let app = if admits_stranger { "unguarded" } else { "server" };
                load::probe_pod("server", app, load::NODE, load::SERVER)
            }
        }
    }
}
