//! The socket on Windows is a named pipe, which only SYSTEM and administrators may call. An ordinary file at the
//! socket's path holds the pipe's name, and shows that an agent has run.

use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::{fs, io, mem};

use fairlead_runtime::administrators::create_pipe;
use tokio::io::AsyncReadExt;
pub(super) use tokio::net::windows::named_pipe::NamedPipeServer as Stream;
use tokio::net::windows::named_pipe::ServerOptions;
use windows_sys::Win32::System::Pipes::PeekNamedPipe;

use crate::client::pipe_name;

pub(super) struct Listener {
    path: PathBuf,
    name: String,
    /// The next caller connects to this instance of the pipe.
    next: Stream,
}

impl Listener {
    pub async fn bind(path: &Path) -> io::Result<Self> {
        let name = pipe_name(path)?;
        if path.exists() && fs::read(path).is_ok_and(|found| !name.as_bytes().starts_with(&found)) {
            return Err(io::Error::other("another program's file is in the way"));
        }
        // An instance that is added to another program's pipe would have that pipe's DACL.
        let next = create_pipe(ServerOptions::new().first_pipe_instance(true), &name)?;
        fs::write(path, &name)?;
        Ok(Self {
            path: path.into(),
            name,
            next,
        })
    }

    /// Returns a test of whether the file is still there.
    pub fn path_check(&self) -> impl Fn() -> bool + use<> {
        let path = self.path.clone();
        move || path.exists()
    }

    pub async fn accept(&mut self) -> io::Result<Stream> {
        let connected = self.next.connect().await;
        // With no instance left, a caller would take the agent for dead.
        let stream = mem::replace(&mut self.next, create_pipe(&ServerOptions::new(), &self.name)?);
        connected.map(|()| stream)
    }
}

/// A plugin says nothing after its request, so anything to read is the end. Windows is asked first, since tokio
/// may not yet have noticed a caller that left while we were stalled.
#[allow(unsafe_code, reason = "this is a system call")]
pub(super) async fn hang_up(stream: &mut Stream) {
    // SAFETY: the handle is open, and every out-pointer may be null.
    let is_open = unsafe {
        PeekNamedPipe(
            stream.as_raw_handle(),
            null_mut(),
            0,
            null_mut(),
            null_mut(),
            null_mut(),
        )
    };
    if is_open != 0 {
        _ = stream.read(&mut [0]).await;
    }
}
