//! Throwaway network namespaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::{panic, thread};

use nix::sched::{CloneFlags, setns, unshare};
use tempfile::TempDir;

use crate::{MissingPrerequisite, run, tool};

/// Runs inside the namespace until its standard input closes, which the kernel sees to however the
/// test ends. It then kills whatever else is there, daemons included, and removes the directory `$1`.
/// `$2` is the test's own namespace, where it must never do that.
const CLEANUP_SCRIPT: &str = r#"
[ "$(readlink /proc/self/ns/net)" != "$2" ] || exit 1
read -r _
for _ in 1 2 3 4 5; do
    found=
    for process in /proc/[0-9]*; do
        if [ "$process" != "/proc/$$" ] && [ "$process/ns/net" -ef /proc/self/ns/net ]; then
            kill -KILL "${process#/proc/}" && found=1
        fi
    done
    [ -n "$found" ] || break
    sleep 0.05
done
rm -rf "$1"
"#;

/// A network namespace with only loopback, and so no route out.
///
/// Clones share it. When the last is dropped, or the test process dies, the namespace goes, with every
/// process in it and its directory.
#[derive(Clone, Debug)]
pub struct Netns(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    name: String,
    handle: Arc<File>,
    cleanup: Child,
    dir: TempDir,
}

impl Netns {
    /// `name` is only for messages, and need not be unique.
    pub fn new(name: &str) -> Result<Self, MissingPrerequisite> {
        tool("ip")?;
        Ok(Self::adopt(name, on_new_thread(new_namespace)?))
    }

    /// Takes over a namespace that something else in the test has made.
    pub(crate) fn adopt(name: &str, handle: File) -> Self {
        let handle = Arc::new(handle);
        let dir = TempDir::with_prefix(format!("fairlead-{name}-")).expect("create a temporary directory");
        let cleanup = command_in(&handle, "sh")
            .args(["-c", CLEANUP_SCRIPT, "cleanup"])
            .arg(dir.path())
            .arg(fs::read_link("/proc/self/ns/net").expect("identify our own namespace"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C must not reach the clean-up process.
            .process_group(0)
            .spawn()
            .expect("start the namespace's cleanup");
        let netns = Self(Arc::new(Inner {
            name: name.to_owned(),
            handle,
            cleanup,
            dir,
        }));
        netns.run("ip link set lo up");
        netns
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// A process in the namespace, by which `ip link` can name it.
    pub fn pid(&self) -> u32 {
        self.0.cleanup.id()
    }

    /// A scratch directory that lasts as long as the namespace.
    pub fn dir(&self) -> &Path {
        self.0.dir.path()
    }

    /// A command that will run in this namespace, under an xtables lock of the namespace's own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command_in(&self.0.handle, program);
        command.env("XTABLES_LOCKFILE", self.xtables_lock());
        command
    }

    /// The file that legacy iptables locks in this namespace.
    pub fn xtables_lock(&self) -> PathBuf {
        self.dir().join("xtables.lock")
    }

    /// Runs a shell script that must succeed at every line, and returns its standard output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script]))
    }

    /// Calls `work` on a thread inside the namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_new_thread(|| {
            self.move_thread_here();
            work()
        })
    }

    /// Moves the thread permanently, so it is only for a thread that [`enter`](Self::enter) started.
    pub(crate) fn move_thread_here(&self) {
        setns(&self.0.handle, CloneFlags::CLONE_NEWNET).expect("enter a network namespace");
    }

    /// Joins two namespaces by a veth pair. Each end is an interface name and an address with its prefix.
    ///
    /// `node.link(("pod0", "198.18.0.1/24"), &pod, ("eth0", "198.18.0.5/24"))`
    #[track_caller]
    pub fn link(&self, ours: (&str, &str), peer: &Self, theirs: (&str, &str)) {
        let peer_pid = peer.pid();
        self.run(&format!(
            "ip link add name {} type veth peer name {} netns {peer_pid}",
            ours.0, theirs.0
        ));
        for (netns, (interface, address)) in [(self, ours), (peer, theirs)] {
            // Duplicate detection would leave an IPv6 address unusable for a second or two.
            let flags = if address.contains(':') { "nodad" } else { "" };
            netns.run(&format!(
                "ip addr add {address} dev {interface} {flags}; ip link set dev {interface} up"
            ));
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.cleanup.wait();
    }
}

fn new_namespace() -> Result<File, MissingPrerequisite> {
    unshare(CloneFlags::CLONE_NEWNET).map_err(|errno| {
        MissingPrerequisite(format!(
            "cannot create a network namespace ({errno}); run as root, through make, or after `. scripts/env.sh`"
        ))
    })?;
    Ok(File::open("/proc/thread-self/ns/net").expect("open the new namespace"))
}

#[allow(
    unsafe_code,
    reason = "a child can change namespace only between fork and exec"
)]
fn command_in(namespace: &Arc<File>, program: impl AsRef<OsStr>) -> Command {
    let namespace = Arc::clone(namespace);
    let mut command = Command::new(program);
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
    command
}

/// A namespace belongs to a thread, so one that ends with the work leaves the caller where it was.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
}
