//! The node's state on disk: one file of JSON lines, shared by the DLL and the test.
//!
//! Each side takes the file's lock, reads the lines that it has not seen, and appends its own. So a
//! change is atomic for the other side, outlives its process, and the whole history can be checked.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use crate::node::{Entry, Node};

pub struct Journal {
    file: File,
    bytes_read: u64,
    node: Node,
    history: Vec<Entry>,
}

impl Journal {
    /// Keep to one per directory and process: on Unix the lock belongs to the process.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let path = dir.join("journal.jsonl");
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?;
        Ok(Self {
            file,
            bytes_read: 0,
            node: Node::default(),
            history: Vec::new(),
        })
    }

    /// Shows `step` the current node and all entries so far, and appends the entries that it returns.
    pub fn transact<T>(&mut self, step: impl FnOnce(&Node, &[Entry]) -> (T, Vec<Entry>)) -> io::Result<T> {
        lock::acquire(&self.file)?;
        let result = self.catch_up().and_then(|()| {
            let (result, entries) = step(&self.node, &self.history);
            self.append(entries).map(|()| result)
        });
        lock::release(&self.file)?;
        result
    }

    fn catch_up(&mut self) -> io::Result<()> {
        let mut unread = Vec::new();
        self.file.seek(SeekFrom::Start(self.bytes_read))?;
        self.file.read_to_end(&mut unread)?;
        for line in unread.split_inclusive(|byte| *byte == b'\n') {
            if !line.ends_with(b"\n") {
                // The last line is incomplete, because its writer was killed.
                return self.file.set_len(self.bytes_read);
            }
            self.record(serde_json::from_slice(line)?, line.len());
        }
        Ok(())
    }

    /// The whole transaction is one line, so that a kill leaves all of it or none.
    fn append(&mut self, entries: Vec<Entry>) -> io::Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut line = serde_json::to_vec(&entries)?;
        line.push(b'\n');
        self.file.seek(SeekFrom::Start(self.bytes_read))?;
        self.file.write_all(&line)?;
        self.record(entries, line.len());
        Ok(())
    }

    fn record(&mut self, entries: Vec<Entry>, bytes: usize) {
        for entry in &entries {
            self.node.apply(entry);
        }
        self.history.extend(entries);
        self.bytes_read += bytes as u64;
    }
}

/// Wine backs a Windows file lock with an `fcntl` lock, so that is the kind to take on this side.
#[cfg(unix)]
mod lock {
    use std::{fs::File, io};

    use rustix::fs::{FlockOperation, fcntl_lock};

    pub fn acquire(file: &File) -> io::Result<()> {
        Ok(rustix::io::retry_on_intr(|| {
            fcntl_lock(file, FlockOperation::LockExclusive)
        })?)
    }

    pub fn release(file: &File) -> io::Result<()> {
        Ok(fcntl_lock(file, FlockOperation::Unlock)?)
    }
}

#[cfg(windows)]
mod lock {
    use std::fs::{File, TryLockError};
    use std::{io, thread, time::Duration};

    /// Wine's own wait for a lock that a Unix process holds polls only every 100 ms.
    pub fn acquire(file: &File) -> io::Result<()> {
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(()),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(1)),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    /// `std` unlocks twice, and Wine answers the second time with a code that `std` does not expect.
    pub fn release(file: &File) -> io::Result<()> {
        const LOCK_VIOLATION: i32 = 33;
        match file.unlock() {
            Err(error) if error.raw_os_error() == Some(LOCK_VIOLATION) => Ok(()),
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::Endpoint;

    fn add(journal: &mut Journal, id: &str) {
        let entry = Entry::Endpoint(Endpoint {
            id: id.into(),
            ..Endpoint::default()
        });
        journal.transact(|_, _| ((), vec![entry])).unwrap();
    }

    fn ids(journal: &mut Journal) -> Vec<String> {
        journal
            .transact(|node, _| (node.endpoints.keys().cloned().collect(), vec![]))
            .unwrap()
    }

    #[test]
    fn each_side_sees_the_other_and_a_torn_line_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let mut killed = Journal::open(dir.path()).unwrap();
        let mut survivor = Journal::open(dir.path()).unwrap();
        add(&mut survivor, "a");
        add(&mut killed, "b");
        killed.file.write_all(&[b'['; 500]).unwrap();

        add(&mut survivor, "c");
        assert_eq!(ids(&mut survivor), ["a", "b", "c"]);
        assert_eq!(ids(&mut Journal::open(dir.path()).unwrap()), ["a", "b", "c"]);
    }
}
