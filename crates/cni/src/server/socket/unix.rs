//! The socket on Linux, which only root and the agent's own user may call.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::UnixListener;
pub(super) use tokio::net::UnixStream as Stream;

pub(super) struct Listener {
    socket: UnixListener,
    path: PathBuf,
    inode: u64,
    owner: u32,
}

impl Listener {
    pub async fn bind(path: &Path) -> io::Result<Self> {
        if path
            .symlink_metadata()
            .is_ok_and(|found| !found.file_type().is_socket())
        {
            return Err(io::Error::other("a file that is not a socket is in the way"));
        }
        if Stream::connect(path).await.is_ok() {
            return Err(io::Error::other("another program is listening there"));
        }
        // The socket is renamed into place, so that the path is never missing and never open to others.
        let temp_file = path.with_added_extension("new");
        _ = fs::remove_file(&temp_file);
        let socket = UnixListener::bind(&temp_file)?;
        fs::set_permissions(&temp_file, Permissions::from_mode(0o600))?;
        let metadata = temp_file.metadata()?;
        fs::rename(&temp_file, path)?;
        Ok(Self {
            socket,
            path: path.into(),
            inode: metadata.ino(),
            owner: metadata.uid(),
        })
    }

    /// Returns a test of whether the path still leads to this listener.
    pub fn path_check(&self) -> impl Fn() -> bool + use<> {
        let path = self.path.clone();
        let inode = self.inode;
        move || path.metadata().is_ok_and(|found| found.ino() == inode)
    }

    pub async fn accept(&mut self) -> io::Result<Stream> {
        loop {
            let (stream, _) = self.socket.accept().await?;
            if stream
                .peer_cred()
                .is_ok_and(|peer| [0, self.owner].contains(&peer.uid()))
            {
                return Ok(stream);
            }
            tracing::debug!("hung up on a caller that is not root");
        }
    }
}

/// A plugin says nothing after its request, so anything to read is the end. The kernel is asked first,
/// since tokio may not yet have noticed a caller that left while we were stalled.
pub(super) async fn hang_up(stream: &mut Stream) {
    let stream = &*stream;
    if recv(stream, &mut [0], RecvFlags::DONTWAIT).err() == Some(Errno::AGAIN) {
        _ = stream
            .async_io(Interest::READABLE, || {
                Ok(recv(stream, &mut [0], RecvFlags::DONTWAIT)?)
            })
            .await;
    }
}
