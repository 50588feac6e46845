//! Reads an agent's settings from the arguments in its Pod.

use fairlead_model::inventory::AgentSettings;
use fairlead_model::mode::Modes;
use fairlead_model::ports::Ports;
use serde_json::Value;

/// Returns `None` unless the pod runs an agent with the policy role, and with arguments that it would accept.
pub(crate) fn settings(pod: &Value) -> Option<AgentSettings> {
    // Any tenant can name a container so, but only an administrator can give it the host's network.
    if pod["spec"]["hostNetwork"] != true {
        return None;
    }
    let arguments = pod["spec"]["containers"]
        .as_array()?
        .iter()
        .find_map(agent_arguments)?;
    let roles = values(&arguments, "--roles");
    if !roles.is_empty() && !roles.contains(&"policy") {
        return None;
    }
    let to_node = values(&arguments, "--allow-to-node").join(",");
    Some(AgentSettings {
        modes: Modes {
            flag: values(&arguments, "--mode")
                .last()
                .unwrap_or(&"enforce")
                .parse()
                .ok()?,
            audit_namespaces: values(&arguments, "--audit-namespaces")
                .into_iter()
                .map(Into::into)
                .collect(),
            ..Modes::default()
        },
        allow_to_node: if to_node.is_empty() {
            Ports::NONE
        } else {
            to_node.parse().ok()?
        },
    })
}

fn agent_arguments(container: &Value) -> Option<Vec<&str>> {
    let list = |key: &str| {
        container[key]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    };
    let names = [&container["name"], &container["image"], &container["command"][0]];
    let is_ours = names
        .iter()
        .any(|name| name.as_str().is_some_and(|name| name.contains("fairlead")));
    let arguments: Vec<_> = list("command").chain(list("args")).collect();
    (is_ours && arguments.contains(&"agent")).then_some(arguments)
}

/// Returns the comma-separated values of every `--flag=VALUE` and `--flag VALUE`.
fn values<'a>(arguments: &[&'a str], flag: &str) -> Vec<&'a str> {
    let value_at = |(index, argument): (usize, &&'a str)| match argument.strip_prefix(flag)? {
        "" => arguments.get(index + 1).copied(),
        rest => rest.strip_prefix('='),
    };
    let given = arguments.iter().enumerate().filter_map(value_at);
    given.flat_map(|list| list.split(',')).collect()
}
