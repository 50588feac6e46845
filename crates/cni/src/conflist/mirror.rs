//! The content of our conflist: the real one's, with our plugin appended.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{DEFAULT_SOCKET, PLUGIN_TYPE, SOURCE_KEY, VERSIONS};

/// Our plugin's configuration.
#[derive(Clone, Debug)]
pub struct Settings {
    pub socket: String,
    pub state_dir: String,
    pub exempt_namespaces: BTreeSet<String>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum MirrorError {
    #[error("it has no name")]
    NoName,
    #[error("a plugin has no type")]
    NoType,
    #[error("it has no plugin that could give addresses")]
    NoPlugin,
    #[error("its cniVersion is {0}, and the plugin speaks {versions}", versions = VERSIONS.join(", "))]
    Version(Value),
    #[error("no name of ours sorts just before it")]
    NoFileName,
}

pub(super) fn build(
    file: &str,
    real: &Value,
    settings: &Settings,
    current: Option<&Value>,
) -> Result<Value, MirrorError> {
    if real["name"].as_str().is_none_or(str::is_empty) {
        return Err(MirrorError::NoName);
    }
    let mut list = if file.ends_with(".conflist") {
        real.clone()
    } else {
        json!({"cniVersion": real["cniVersion"], "name": real["name"], "plugins": [real]})
    };
    keep_our_versions(&mut list)?;

    let mut chain: Vec<_> = plugins(&list)
        .filter(|plugin| !is_our_plugin(plugin))
        .cloned()
        .collect();
    if !chain.iter().all(has_type) {
        return Err(MirrorError::NoType);
    }
    let main = chain.first().ok_or(MirrorError::NoPlugin)?["type"].clone();
    // Service meshes append themselves to the first conflist, and do it again if they are removed.
    let appended: Vec<_> = (current
        .into_iter()
        .flat_map(plugins)
        .skip_while(|plugin| !is_our_plugin(plugin)))
    .filter(|plugin| has_type(plugin) && !is_our_plugin(plugin) && plugin["type"] != main)
    .collect();
    chain.retain(|plugin| appended.iter().all(|other| other["type"] != plugin["type"]));
    chain.push(json!({
        "type": PLUGIN_TYPE,
        "socket": settings.socket,
        "stateDir": settings.state_dir,
        "exemptNamespaces": settings.exempt_namespaces,
        SOURCE_KEY: file,
    }));
    chain.extend(appended.into_iter().cloned());
    list["plugins"] = chain.into();
    Ok(list)
}

/// Whether every address in a conflist of ours comes from this agent, and no other plugin has appended itself.
pub(super) fn adds_nothing(list: &Value, settings: &Settings) -> bool {
    let asks_this_agent = |plugin: &Value| {
        let ipam = &plugin["ipam"];
        is_our_plugin(ipam) && ipam["socket"].as_str().unwrap_or(DEFAULT_SOCKET) == settings.socket
    };
    asks_this_agent(&list["plugins"][0])
        && plugins(list).all(|plugin| plugin["ipam"].is_null() || asks_this_agent(plugin))
        && plugins(list).last().is_some_and(is_our_plugin)
}

/// The file that a conflist of ours mirrors.
pub(super) fn source(list: &Value) -> Option<&str> {
    plugins(list).find(|plugin| is_our_plugin(plugin))?[SOURCE_KEY].as_str()
}

pub(super) fn is_our_plugin(plugin: &Value) -> bool {
    plugin["type"] == PLUGIN_TYPE
}

/// The runtime takes the highest version offered, without asking the plugins.
fn keep_our_versions(list: &mut Value) -> Result<(), MirrorError> {
    let is_supported = |version: &Value| VERSIONS.iter().any(|ours| version == ours);
    if let Some(Value::Array(offered)) = list.get_mut("cniVersions") {
        offered.retain(is_supported);
    }
    match &list["cniVersion"] {
        version if is_supported(version) => Ok(()),
        version => Err(MirrorError::Version(version.clone())),
    }
}

fn plugins(list: &Value) -> impl Iterator<Item = &Value> {
    list["plugins"].as_array().into_iter().flatten()
}

fn has_type(plugin: &Value) -> bool {
    plugin["type"].as_str().is_some_and(|name| !name.is_empty())
}
