//! What a cluster's agents do with the policies, by their arguments and their Nodes' labels.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::{AgentSettings, Inventory};
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::pod::{Node, Pod};
use fairlead_model::ports::Ports;

use crate::{PortTable, text};

/// Where nothing says otherwise, policies count as enforced.
pub struct Enforcement<'a> {
    inventory: &'a Inventory,
    /// A node is here if it has an agent or a mode label.
    modes: BTreeMap<&'a str, Modes>,
    /// The nodes on which Azure NPM runs, with the modes of our own agent.
    beside_npm: BTreeMap<&'a str, Modes>,
    without_agent: Vec<&'a str>,
}

impl<'a> Enforcement<'a> {
    pub fn new(nodes: &'a [Node], pods: &'a [Pod], inventory: &'a Inventory) -> Self {
        let mut modes: BTreeMap<_, _> = inventory
            .agents
            .iter()
            .map(|(node, agent)| (&**node, agent.modes.clone()))
            .collect();
        for node in nodes.iter().filter(|node| node.mode.is_some()) {
            modes.entry(&node.name).or_default().label = node.mode;
        }
        // Azure NPM enforces the policies, whatever our mode.
        let with_npm: BTreeSet<_> = pods
            .iter()
            .filter(|pod| pod.is_azure_npm())
            .filter_map(|pod| pod.node.as_deref())
            .collect();
        let mut beside_npm = BTreeMap::new();
        for node in with_npm {
            beside_npm.insert(node, modes.insert(node, Modes::default()).unwrap_or_default());
        }
        let names = nodes.iter().map(|node| &*node.name);
        let names: BTreeSet<_> = names
            .chain(pods.iter().filter_map(|pod| pod.node.as_deref()))
            .collect();
        Self {
            inventory,
            without_agent: names
                .into_iter()
                .filter(|name| !modes.contains_key(name))
                .collect(),
            modes,
            beside_npm,
        }
    }

    /// A pod that has no node yet gets the strictest mode of any node.
    pub fn mode_of(&self, pod: &Pod) -> Mode {
        let of_pod = |modes: &Modes| modes.of_namespace(&pod.name.namespace);
        match pod.node.as_deref() {
            Some(node) => self.modes.get(node).map(of_pod),
            None if self.inventory.agents.is_empty() => None,
            None => self.modes.values().map(of_pod).min(),
        }
        .unwrap_or_default()
    }

    /// Returns our agent's mode for the pod, if Azure NPM runs on its node. NPM ignores cluster policies.
    pub fn mode_beside_npm(&self, pod: &Pod) -> Option<Mode> {
        let modes = self.beside_npm.get(pod.node.as_deref()?)?;
        Some(modes.of_namespace(&pod.name.namespace))
    }

    /// Names the nodes on which only Azure NPM enforces, for some namespace or for all.
    pub fn without_guardrails(&self) -> Vec<&'a str> {
        let inventory = self.inventory;
        let is_left_to_npm = |node: &str, modes: &Modes| {
            inventory.windows_nodes.contains(node)
                || modes.of_node() != Mode::Enforce
                || (inventory.is_whole_cluster && !inventory.agents.contains_key(node))
        };
        (self.beside_npm.iter())
            .filter(|(node, modes)| is_left_to_npm(node, modes))
            .map(|(node, _)| *node)
            .collect()
    }

    pub fn is_enforced_everywhere(&self, namespace: &str) -> bool {
        self.modes
            .values()
            .all(|modes| modes.of_namespace(namespace) == Mode::Enforce)
    }

    /// Names the nodes that let something pass that they denied in `earlier`, whatever the policies say.
    pub fn weakened_since(&self, earlier: &Self) -> Vec<&'a str> {
        let default = Modes::default();
        let allowed = |state: &Self, node: &str| {
            let agent = state.inventory.agents.get(node);
            agent.map(|agent| PortTable::from(&agent.allow_to_node))
        };
        let is_weakened = |(node, now): &(&&'a str, &Modes)| {
            let before = earlier.modes.get(**node).unwrap_or(&default);
            // The empty name stands for the namespaces that neither side lists.
            let listed = now.audit_namespaces.iter().chain(&before.audit_namespaces);
            let mut namespaces = listed.map(String::as_str).chain([""]);
            namespaces.any(|name| {
                now.of_namespace(name) != Mode::Enforce && before.of_namespace(name) == Mode::Enforce
            }) || allowed(self, node)
                .zip(allowed(earlier, node))
                .is_some_and(|(now, before)| !now.difference(&before).is_empty())
        };
        self.modes
            .iter()
            .filter(is_weakened)
            .map(|(node, _)| *node)
            .collect()
    }

    /// Returns the `--allow-to-node` of the agent on the pod's node.
    pub fn allow_to_node(&self, pod: &Pod) -> Option<&'a Ports> {
        Some(&self.inventory.agents.get(pod.node.as_deref()?)?.allow_to_node)
    }

    /// Returns the `--allow-to-node` that every agent has, or no ports if they differ.
    pub fn common_allow_to_node(inventory: &Inventory) -> Ports {
        let mut all = inventory.agents.values().map(|agent| &agent.allow_to_node);
        let first = all.next().filter(|first| all.all(|other| other == *first));
        first.cloned().unwrap_or(Ports::NONE)
    }

    /// One sentence for each way in which traffic may differ from what the policies say.
    pub fn notes(&self) -> Vec<String> {
        let mut nodes_by_note = BTreeMap::<_, Vec<_>>::new();
        let mut add = |note: String, node| nodes_by_note.entry(note).or_default().push(node);
        for (node, modes) in &self.modes {
            match modes.of_node() {
                Mode::Enforce => {}
                Mode::Audit if !modes.audit_namespaces.is_empty() => {
                    let namespaces =
                        Vec::from_iter(modes.audit_namespaces.iter().map(String::as_str)).join(", ");
                    add(
                        format!("the mode is audit for {namespaces}, so what their policies deny passes"),
                        *node,
                    );
                }
                mode => add(format!("the mode is {mode}, so what policies deny passes"), *node),
            }
        }
        for (node, AgentSettings { allow_to_node, .. }) in &self.inventory.agents {
            if !allow_to_node.is_empty() {
                let ports = describe(allow_to_node);
                add(
                    format!("--allow-to-node lets every pod reach its own node ({ports})"),
                    &**node,
                );
            }
        }
        if self.inventory.is_whole_cluster && !self.inventory.agents.is_empty() {
            for node in &self.without_agent {
                add("no agent pod runs, so policies may not be enforced".into(), *node);
            }
        }
        let mut notes: Vec<_> = (nodes_by_note.into_iter())
            .map(|(note, nodes)| format!("on {}: {note}", text::some_of(nodes)))
            .collect();
        if self.inventory.is_whole_cluster && self.inventory.agents.is_empty() {
            notes.push(
                "no fairlead agent pod was found, so this holds only if something enforces the policies"
                    .into(),
            );
        }
        notes
    }
}

fn describe(ports: &Ports) -> String {
    let Ports::Only(listed) = ports else {
        return "all ports".into();
    };
    let of_protocols = listed
        .iter()
        .map(|(protocol, ports)| format!("{protocol} {ports}"));
    of_protocols.collect::<Vec<_>>().join(", ")
}
