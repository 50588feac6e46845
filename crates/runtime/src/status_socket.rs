//! An abstract Unix socket, named after the state directory, on which the agent gives its status.
//!
//! It needs no disk, and an answer proves that the agent runs. Anyone in the network namespace can bind
//! or call such a name, so each end accepts only root and its own user.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use fairlead_model::digest::Digest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::Error;
use crate::overview::{Overview, OverviewError};
use crate::status::Status;

const STATUS: &str = "status";
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// Returns `None` if the name cannot be had, and no agent has it.
pub fn bind(state_dir: &Path) -> Result<Option<UnixListener>, Error> {
    let bound = name(state_dir, STATUS).and_then(SocketAddr::from_abstract_name);
    match bound.and_then(|address| UnixListener::bind_addr(&address)) {
        Ok(listener) => Ok(Some(listener)),
        Err(_) if block_on(async { connect(state_dir, STATUS).await.map(drop) }).is_ok() => {
            Err(Error::AlreadyRunning(state_dir.into()))
        }
        Err(error) => {
            tracing::warn!(%error, "cannot bind the status socket");
            Ok(None)
        }
    }
}

pub fn serve(
    listener: &UnixListener,
    node: String,
    status: Status,
) -> io::Result<impl Future<Output = ()> + use<>> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener.try_clone()?)?;
    let overview = move || std::future::ready(serde_json::to_vec(&status.overview(&node)).ok());
    Ok(answer_each(listener, overview))
}

/// Gives another document on a socket of its own. It returns only if the name cannot be had.
pub async fn serve_document<F: Future<Output = Option<Vec<u8>>>>(
    state_dir: &Path,
    kind: &str,
    document: impl Fn() -> F,
) -> io::Result<()> {
    let listener = tokio::net::UnixListener::bind(format!("\0{}", name(state_dir, kind)?))?;
    answer_each(listener, document).await;
    Ok(())
}

async fn answer_each<F: Future<Output = Option<Vec<u8>>>>(
    listener: tokio::net::UnixListener,
    document: impl Fn() -> F,
) {
    loop {
        match listener.accept().await {
            Ok((mut stream, _)) if is_trusted(&stream) => {
                if let Some(answer) = document().await {
                    _ = timeout(WRITE_TIMEOUT, stream.write_all(&answer)).await;
                }
            }
            Ok(_) => {}
            Err(_) => sleep(ACCEPT_RETRY).await,
        }
    }
}

/// Returns `None` if no agent in this network namespace takes the call.
pub fn query(state_dir: &Path) -> Option<Result<Overview, OverviewError>> {
    match read_document(state_dir, STATUS)? {
        Ok(answer) => serde_json::from_slice(&answer).ok().map(Ok),
        Err(_) => Some(Err(OverviewError::NoAnswer(READ_TIMEOUT))),
    }
}

/// Returns `None` if no agent takes the call, and an error if one does not answer in time.
pub fn read_document(state_dir: &Path, kind: &str) -> Option<io::Result<Vec<u8>>> {
    let mut answer = Vec::new();
    let read = async {
        timeout(
            READ_TIMEOUT,
            connect(state_dir, kind).await?.read_to_end(&mut answer),
        )
        .await?
    };
    match block_on(read) {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Some(Err(error)),
        _ => (!answer.is_empty()).then_some(Ok(answer)),
    }
}

async fn connect(state_dir: &Path, kind: &str) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(format!("\0{}", name(state_dir, kind)?)).await?;
    if is_trusted(&stream) {
        Ok(stream)
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

fn name(state_dir: &Path, kind: &str) -> io::Result<String> {
    let path: PathBuf = path::absolute(state_dir)?.components().collect();
    Ok(format!(
        "fairlead-{kind}-{}",
        Digest::of(&path.display().to_string())
    ))
}

fn is_trusted(stream: &UnixStream) -> bool {
    let own_user = std::fs::metadata("/proc/self").map_or(0, |process| process.uid());
    stream
        .peer_cred()
        .is_ok_and(|peer| [0, own_user].contains(&peer.uid()))
}

/// It uses a thread of its own, because some callers are inside a runtime and others are not.
fn block_on<T: Send>(work: impl Future<Output = io::Result<T>> + Send) -> io::Result<T> {
    let run = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(work)
    };
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
