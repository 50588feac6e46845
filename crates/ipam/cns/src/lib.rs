//! Azure's formats, and nothing else. Which address goes to whom is decided elsewhere.
//!
//! ```text
//! azure-vnet, azure-ipam ─┬─ api, over HTTP ────┬─ agent ─┬─ wireserver ─ Azure's host
//!           ▲             ├─ deletes, as files ─┤         ├─ state, shared with CNS
//!           └─────────────┴─ conflist ──────────┘         └─ config, CNS's own
//! ```

pub mod api;
pub mod config;
pub mod conflist;
pub mod deletes;
mod files;
mod go;
pub mod state;
pub mod wireserver;

use fairlead_model::ObjectName;

/// The longest container or interface ID that is accepted. A runtime's have 64 characters.
const MAX_ID_LEN: usize = 256;

fn is_id(text: &str) -> bool {
    text.len() <= MAX_ID_LEN && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Azure's formats use an empty name for a sandbox with no pod.
fn pod(namespace: &str, name: &str) -> Option<ObjectName> {
    (!name.is_empty()).then(|| ObjectName::new(namespace, name))
}

fn namespace_and_name(pod: Option<&ObjectName>) -> (&str, &str) {
    pod.map_or(("", ""), |pod| (&pod.namespace, &pod.name))
}
