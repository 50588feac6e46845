//! The agent's end of the socket.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::connections::{Activity, Connections};
use fairlead_runtime::status::ReadinessCheck;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::sleep;

use super::router::{RequestError, RequestRouter};
use crate::wire::{self, MAX_MESSAGE, PLUGIN_TIMEOUT, Reply};

/// This is more than the pods that a node can hold. If all are busy, further callers wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 256;
const MIN_RETRY: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Listens at `path` whenever it can. The socket stays on exit, which tells STATUS that an agent has run.
pub(super) async fn serve(
    path: PathBuf,
    router: Arc<RequestRouter>,
    serving: watch::Sender<bool>,
    status: Option<ReadinessCheck>,
) {
    let mut last_problem = None;
    let mut backoff = Backoff::new(MIN_RETRY, CHECK_INTERVAL);
    loop {
        let listener = Listener::bind(&path).await;
        let problem = listener
            .as_ref()
            .err()
            .map(|error| format!("{}: {error}", path.display()));
        if problem.is_some() && problem != last_problem {
            tracing::warn!(
                error = problem,
                "cannot listen for the CNI plugin; enforcement goes on"
            );
        }
        router.metrics.serving.set(i64::from(problem.is_none()));
        serving.send_replace(problem.is_none());
        if let Some(status) = &status {
            status.set(problem.clone());
        }
        last_problem = problem;
        match listener {
            Ok(listener) => {
                backoff.reset();
                tokio::select! {
                    () = listener.accept(&router) => {}
                    () = listener.lost(&path) => tracing::warn!("the CNI socket was removed or replaced"),
                }
            }
            Err(_) => sleep(backoff.next_delay()).await,
        }
    }
}

struct Listener {
    socket: UnixListener,
    inode: u64,
    owner: u32,
    _lock: File,
}

impl Listener {
    async fn bind(path: &Path) -> io::Result<Self> {
        if let Some(dir) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        }
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path.with_added_extension("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another agent is listening there"),
            TryLockError::Error(error) => error,
        })?;
        if path
            .symlink_metadata()
            .is_ok_and(|found| !found.file_type().is_socket())
        {
            return Err(io::Error::other("a file that is not a socket is in the way"));
        }
        if UnixStream::connect(path).await.is_ok() {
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
            inode: metadata.ino(),
            owner: metadata.uid(),
            _lock: lock,
        })
    }

    async fn lost(&self, path: &Path) {
        while path.metadata().is_ok_and(|found| found.ino() == self.inode) {
            fairlead_runtime::ticker::wait(CHECK_INTERVAL).await;
        }
    }

    async fn accept(&self, router: &Arc<RequestRouter>) {
        let mut connections = Connections::new(MAX_CONNECTIONS, PLUGIN_TIMEOUT);
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) if self.admits(&stream) => {
                    connections
                        .spawn(|activity| handle_connection(stream, router.clone(), activity))
                        .await;
                }
                Ok(_) => tracing::debug!("hung up on a caller that is not root"),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a call from the CNI plugin");
                    sleep(CHECK_INTERVAL).await;
                }
            }
        }
    }

    fn admits(&self, stream: &UnixStream) -> bool {
        stream
            .peer_cred()
            .is_ok_and(|peer| [0, self.owner].contains(&peer.uid()))
    }
}

async fn handle_connection(mut stream: UnixStream, router: Arc<RequestRouter>, activity: Activity) {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader.take(MAX_MESSAGE));
    let mut line = Vec::new();
    let Ok(1..) = reader.read_until(b'\n', &mut line).await else {
        return;
    };
    activity.set_busy();
    let result = match wire::decode(&line) {
        Ok(request) => router.answer(request, hang_up(writer.as_ref())).await,
        Err(error) => {
            tracing::warn!(%error, "cannot read a request from the CNI plugin");
            router.metrics.requests("unreadable", false).inc();
            Err(RequestError::Unreadable(error))
        }
    };
    activity.set_idle();
    let reply = result.unwrap_or_else(|error| Reply::Refused {
        reason: error.to_string(),
    });
    if let Ok(line) = wire::encode(&reply) {
        _ = writer.write_all(&line).await;
    }
}

/// A plugin says nothing after its request, so anything to read is the end. The kernel is asked first,
/// since tokio may not yet have noticed a caller that left while we were stalled.
async fn hang_up(stream: &UnixStream) {
    if recv(stream, &mut [0], RecvFlags::DONTWAIT).err() == Some(Errno::AGAIN) {
        _ = stream
            .async_io(Interest::READABLE, || {
                Ok(recv(stream, &mut [0], RecvFlags::DONTWAIT)?)
            })
            .await;
    }
}
