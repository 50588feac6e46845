//! A namespace's iptables, read and written with the real programs, and a network to send packets through.

mod network;

pub use network::{Flows, NODE_IP, POD_IP, POD_SUBNET, Service, SnatNetwork, snat_rules};

use crate::{MissingPrerequisite, Netns, run_with_input, tool};

/// One back end in one namespace.
#[derive(Clone, Debug)]
pub struct Iptables {
    netns: Netns,
    backend: &'static str,
}

impl Iptables {
    pub const BACKENDS: [&str; 2] = ["nft", "legacy"];

    /// `backend` is `nft` or `legacy`.
    pub fn new(netns: &Netns, backend: &'static str) -> Result<Self, MissingPrerequisite> {
        tool(&format!("iptables-{backend}"))?;
        Ok(Self {
            netns: netns.clone(),
            backend,
        })
    }

    pub fn backend(&self) -> &'static str {
        self.backend
    }

    /// Runs `iptables -t nat ARGUMENTS`, split as a shell would.
    #[track_caller]
    pub fn nat(&self, arguments: &str) -> String {
        self.netns
            .run(&format!("iptables-{} --wait 30 -t nat {arguments}", self.backend))
    }

    /// Commits `iptables-restore` lines to a table, on top of what it holds.
    #[track_caller]
    pub fn commit(&self, table: &str, lines: &[impl AsRef<str>]) {
        let lines: String = lines.iter().map(|line| format!("{}\n", line.as_ref())).collect();
        let mut restore = self.netns.command(format!("iptables-{}-restore", self.backend));
        run_with_input(
            restore.args(["--wait", "30", "--noflush"]),
            &format!("*{table}\n{lines}COMMIT\n"),
        );
    }

    /// Makes the chain by which kubelet shows that the node uses this back end.
    #[track_caller]
    pub fn add_kubelet_hint(&self) {
        self.commit("mangle", &[":KUBE-IPTABLES-HINT - [0:0]"]);
    }

    /// The rules of a nat chain, each without its `-A CHAIN`. A missing chain has none.
    #[track_caller]
    pub fn rules(&self, chain: &str) -> Vec<String> {
        let prefix = format!("-A {chain} ");
        self.nat("-S")
            .lines()
            .filter_map(|line| line.strip_prefix(&prefix))
            .map(str::to_owned)
            .collect()
    }

    #[track_caller]
    pub fn has_chain(&self, chain: &str) -> bool {
        self.nat("-S")
            .lines()
            .any(|line| line.strip_prefix("-N ") == Some(chain))
    }

    /// How many packets the rules of a nat chain have matched. Only a flow's first packet gets there.
    #[track_caller]
    pub fn packets(&self, chain: &str) -> u64 {
        let listing = self.nat(&format!("-L {chain} --numeric --verbose --exact"));
        listing
            .lines()
            .filter_map(|line| line.split_whitespace().next()?.parse::<u64>().ok())
            .sum()
    }
}
