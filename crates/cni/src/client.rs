//! The plugin's end of the socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::wire::{self, MAX_MESSAGE, Reply, Request};

pub(crate) fn ask(socket: &Path, request: Request, timeout: Duration) -> io::Result<Reply> {
    // A thread puts the whole exchange under one deadline, because `connect` has none and blocks while the backlog is full.
    let (sender, receiver) = mpsc::channel();
    let socket = socket.to_owned();
    thread::Builder::new().spawn(move || _ = sender.send(exchange(&socket, &request)))?;
    receiver.recv_timeout(timeout).unwrap_or_else(|_| {
        Err(io::Error::new(
            io::ErrorKind::TimedOut,
            format!("no answer within {timeout:?}"),
        ))
    })
}

fn exchange(socket: &Path, request: &Request) -> io::Result<Reply> {
    let mut stream = connect(socket)?;
    stream.write_all(&wire::encode(request).map_err(io::Error::other)?)?;
    let mut line = Vec::new();
    if BufReader::new(stream.take(MAX_MESSAGE)).read_until(b'\n', &mut line)? == 0 {
        return Err(io::Error::other("it closed the connection"));
    }
    wire::decode(&line).map_err(io::Error::other)
}

#[cfg(unix)]
fn connect(socket: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    std::os::unix::net::UnixStream::connect(socket)
}

/// Only administrators can create a pipe under this prefix, so no other user can pose as the agent.
#[cfg(windows)]
pub(crate) fn pipe_name(socket: &Path) -> io::Result<String> {
    let path = std::path::absolute(socket)?.to_string_lossy().to_lowercase();
    let digest = fairlead_model::digest::Digest::of(&path);
    Ok(format!(
        r"\\.\pipe\ProtectedPrefix\Administrators\fairlead-{digest}"
    ))
}

#[cfg(windows)]
fn connect(socket: &Path) -> io::Result<std::fs::File> {
    use windows_sys::Win32::Foundation::ERROR_PIPE_BUSY;

    let name = pipe_name(socket)?;
    loop {
        match std::fs::File::options().read(true).write(true).open(&name) {
            // A pipe has no backlog. The agent opens the next instance once it has accepted the last caller.
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY.cast_signed()) => {
                thread::sleep(Duration::from_millis(10));
            }
            result => return result,
        }
    }
}
