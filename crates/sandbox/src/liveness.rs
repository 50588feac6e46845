//! The liveness check, which decides from the node's links and files whether a sandbox still exists.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fairlead_model::pod::Liveness;
use serde::{Deserialize, Serialize};

/// What a sandbox has on the node. All of it is removed with the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostResources {
    /// The interface indexes of the node's ends of its veth or netkit pairs. A bridge is never among them.
    pub links: BTreeSet<u32>,
    pub netns: Option<NetnsFile>,
}

/// The file that holds a sandbox's network namespace. The CNI socket carries this type.
///
/// On Windows there is no such file, and `path` is the GUID of the sandbox's HCN namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetnsFile {
    pub path: PathBuf,
    /// The device and inode of its directory. A container can have another directory at the same path.
    #[serde(rename = "folder")]
    pub dir_id: (u64, u64),
}

impl HostResources {
    /// The links decide if there are any, because a running pod can lose its namespace file.
    pub(crate) fn liveness(&self, is_link_gone: impl Fn(u32) -> bool) -> Liveness {
        if self.links.is_empty() {
            self.netns.as_ref().map_or(Liveness::Unknown, NetnsFile::liveness)
        } else if self.links.iter().all(|index| is_link_gone(*index)) {
            Liveness::Gone
        } else {
            Liveness::Alive
        }
    }
}

#[cfg(windows)]
impl NetnsFile {
    /// Returns `None` if the runtime gave something other than a GUID.
    pub fn at(path: &Path) -> Option<Self> {
        let id: uuid::Uuid = path.to_str()?.parse().ok()?;
        Some(Self {
            path: id.to_string().into(),
            dir_id: (0, 0),
        })
    }

    /// Only HNS knows, and it is asked apart from this check.
    fn liveness(&self) -> Liveness {
        Liveness::Unknown
    }
}

impl NetnsFile {
    pub fn hcn_namespace(&self) -> Option<String> {
        cfg!(windows).then(|| self.path.to_string_lossy().into_owned())
    }
}

#[cfg(unix)]
impl NetnsFile {
    /// Returns `None` if this process cannot see the file's directory.
    pub fn at(path: &Path) -> Option<Self> {
        Some(Self {
            path: path.into(),
            dir_id: dir_id(path.parent()?)?,
        })
    }

    fn liveness(&self) -> Liveness {
        let is_missing = self
            .path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        if is_missing && Self::at(&self.path).as_ref() == Some(self) {
            Liveness::Gone
        } else if self.path.exists() {
            Liveness::Alive
        } else {
            Liveness::Unknown
        }
    }
}

/// Returns a test of whether a link is gone. The test answers `false` in case of doubt.
#[cfg(target_os = "linux")]
pub(crate) fn link_check() -> impl Fn(u32) -> bool {
    use rustix::io::Errno;
    use rustix::net::netdevice::index_to_name;

    // Any socket can ask about the links of its network namespace.
    let socket = std::os::unix::net::UnixDatagram::unbound();
    move |index| {
        socket
            .as_ref()
            .is_ok_and(|socket| index_to_name(socket, index) == Err(Errno::NODEV))
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn link_check() -> impl Fn(u32) -> bool {
    |_| false
}

#[cfg(unix)]
fn dir_id(dir: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;

    let metadata = dir.metadata().ok()?;
    Some((metadata.dev(), metadata.ino()))
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_missing_namespace_file_counts_only_in_the_directory_that_held_it() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("netns");
        let path = dir.join("c1");
        fs::create_dir(&dir).unwrap();
        fs::write(&path, "").unwrap();
        let file = NetnsFile::at(&path).unwrap();
        assert_eq!(file.liveness(), Liveness::Alive);
        fs::remove_file(&path).unwrap();
        assert_eq!(file.liveness(), Liveness::Gone);
        fs::rename(&dir, root.path().join("moved")).unwrap();
        assert_eq!(file.liveness(), Liveness::Unknown);
        fs::create_dir(&dir).unwrap();
        assert_eq!(file.liveness(), Liveness::Unknown);
    }

    #[test]
    fn a_sandbox_with_a_link_left_is_alive_without_its_namespace_file() {
        let dir = tempfile::tempdir().unwrap();
        let missing = NetnsFile::at(&dir.path().join("c1"));
        let liveness = |links: &[u32], netns| {
            let links = links.iter().copied().collect();
            HostResources { links, netns }.liveness(|index| index != 7)
        };
        assert_eq!(liveness(&[7, 8], missing.clone()), Liveness::Alive);
        assert_eq!(liveness(&[8], None), Liveness::Gone);
        assert_eq!(liveness(&[], missing), Liveness::Gone);
        assert_eq!(liveness(&[], None), Liveness::Unknown);
    }
}
