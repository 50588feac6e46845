//! ADDs whose pods started without a binding, left for the agent as files beside its socket.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use fairlead_runtime::state;
use fairlead_sandbox::{HostResources, MissedAdd, Sandbox};
use serde::{Deserialize, Serialize};

use crate::missed::MAX_FILES;
use crate::wire::{Add, Attachment};

#[derive(Clone, Debug)]
pub(crate) struct MissedAdds(PathBuf);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    add: Add,
    /// The links are looked up at once, because later the addresses may lead to another sandbox.
    links: BTreeSet<u32>,
    boot_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    netns_cookie: Option<u64>,
}

impl Entry {
    fn is_current(&self) -> bool {
        !state::is_another_boot(&self.boot_id, &state::boot_id())
            && !state::is_another_netns(self.netns_cookie)
    }
}

impl MissedAdds {
    pub fn beside(socket: &Path) -> Self {
        Self(socket.with_added_extension("missed-adds"))
    }

    /// After a reboot, no agent may have made the socket's directory yet.
    pub fn record(&self, add: &Add) -> io::Result<()> {
        state::create_private_dir(&self.0)?;
        if fs::read_dir(&self.0)?.count() >= MAX_FILES {
            return Err(io::Error::other(format!("{MAX_FILES} are waiting already")));
        }
        let entry = Entry {
            add: add.clone(),
            links: add.host_links(),
            boot_id: state::boot_id(),
            netns_cookie: state::netns_cookie(),
        };
        fs::write(self.path(&add.attachment), serde_json::to_vec(&entry)?)
    }

    /// Lists the ADDs of this boot and network namespace.
    pub fn list(&self) -> Vec<MissedAdd> {
        let current = self.entries().filter(Entry::is_current);
        current
            .map(|Entry { add, links, .. }| MissedAdd {
                attachment: add.attachment,
                pod: add.pod,
                uid: add.uid,
                sandbox: Sandbox {
                    pod: None,
                    addresses: add.addresses,
                    network: Some(add.network),
                    host: HostResources {
                        links,
                        netns: add.netns,
                    },
                },
            })
            .collect()
    }

    /// Removes the ADDs of another boot or network namespace. Only the agent may judge that, because a runtime
    /// can call the plugin from a network namespace other than the node's.
    #[cfg_attr(
        not(any(windows, target_os = "linux")),
        allow(dead_code, reason = "only Linux and Windows serve the plugin")
    )]
    pub fn remove_outdated(&self) {
        for entry in self.entries().filter(|entry| !entry.is_current()) {
            self.forget(&entry.add.attachment);
        }
    }

    pub fn contains(&self, attachment: &Attachment) -> bool {
        self.path(attachment).exists()
    }

    pub fn forget(&self, attachment: &Attachment) {
        _ = fs::remove_file(self.path(attachment));
    }

    /// Forgets the ADDs that had any of these addresses.
    pub fn forget_owners(&self, addresses: &BTreeSet<IpAddr>) {
        for missed in self.list() {
            if !missed.sandbox.addresses.is_disjoint(addresses) {
                self.forget(&missed.attachment);
            }
        }
    }

    #[cfg_attr(
        not(any(windows, target_os = "linux")),
        allow(dead_code, reason = "only Linux and Windows install the plugin")
    )]
    pub fn clear(&self) {
        _ = fs::remove_dir_all(&self.0);
    }

    /// A file that is still being written is left for the next call.
    fn entries(&self) -> impl Iterator<Item = Entry> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        files.filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok())
    }

    fn path(&self, Attachment { container, interface }: &Attachment) -> PathBuf {
        self.0.join(format!("{container}@{interface}.json"))
    }
}
