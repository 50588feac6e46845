//! `fairlead agent` as a black box: started in a namespace, and watched as an operator would watch it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Mutex, MutexGuard};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::http::{Client, Response};
use crate::{Netns, Process, TIMEOUT, wait_for, wait_until};

/// Stands in for Azure's DNS address, to which no test may send.
pub const DNS_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 53);
/// Stands in for the address of Azure's instance metadata service.
pub const IMDS_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);

/// Ports start below the ephemeral range, where an outgoing connection could take one first.
static NEXT_PORT: AtomicU16 = AtomicU16::new(19000);

/// How to start an agent. Starting one spec twice is a restart, on the same state.
///
/// The node is `n1`, `--listen` is a fresh loopback port, Azure's addresses are the stand-ins, there is no
/// wireserver, and Azure's files and the CNI directories are in the namespace's own directory.
#[derive(Clone, Debug)]
pub struct AgentSpec {
    netns: Netns,
    program: OsString,
    leading_args: Vec<OsString>,
    flags: BTreeMap<String, OsString>,
    switches: Vec<String>,
    env: BTreeMap<OsString, OsString>,
}

impl AgentSpec {
    pub fn new(netns: &Netns, binary: impl AsRef<OsStr>) -> Self {
        Self::from_command(netns, &Command::new(binary))
            .flag("--cni-socket", netns.dir().join("run/agent.sock"))
    }

    /// Takes the program, arguments and environment from a command such as `wine fairlead.exe`.
    pub fn from_command(netns: &Netns, prefix: &Command) -> Self {
        let spec = Self {
            netns: netns.clone(),
            program: prefix.get_program().to_owned(),
            leading_args: prefix.get_args().map(OsStr::to_owned).collect(),
            flags: BTreeMap::new(),
            switches: Vec::new(),
            env: prefix
                .get_envs()
                .filter_map(|(name, value)| Some((name.into(), value?.into())))
                .collect(),
        };
        spec.flag("--node", "n1")
            .flag("--state-dir", netns.dir().join("state"))
            .flag("--cni-bin-dir", netns.dir().join("cni/bin"))
            .flag("--cni-conf-dir", netns.dir().join("cni/net.d"))
            .flag("--dns-ip", DNS_IP.to_string())
            .flag("--imds-ip", IMDS_IP.to_string())
            .flag("--wireserver", "off")
            .flag(
                "--cns-endpoints-file",
                netns.dir().join("azure/azure-endpoints.json"),
            )
            .flag("--azure-vnet-file", netns.dir().join("azure/azure-vnet.json"))
            .flag("--async-delete-dir", netns.dir().join("azure/deleteIDs"))
    }

    /// Runs the agent through a program, such as `unshare`, that takes its command as the last arguments.
    pub fn wrapped_in(mut self, wrapper: &Command) -> Self {
        let program = std::mem::replace(&mut self.program, wrapper.get_program().to_owned());
        self.leading_args
            .splice(..0, wrapper.get_args().map(OsStr::to_owned).chain([program]));
        self
    }

    /// Sets a flag, replacing any earlier value.
    pub fn flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.flags.insert(name.to_owned(), value.as_ref().to_owned());
        self
    }

    /// Leaves a flag to its default.
    pub fn without(mut self, name: &str) -> Self {
        self.flags.remove(name);
        self
    }

    /// Adds a flag that takes no value.
    pub fn switch(mut self, name: &str) -> Self {
        self.switches.push(name.to_owned());
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.into(), value.as_ref().to_owned());
        self
    }

    pub fn roles(self, roles: &str) -> Self {
        self.flag("--roles", roles)
    }

    pub fn manifests(self, path: impl AsRef<Path>) -> Self {
        self.flag("--manifests", path.as_ref())
    }

    pub fn kubeconfig(self, path: impl AsRef<Path>) -> Self {
        self.flag("--kubeconfig", path.as_ref())
    }

    pub fn state_dir(&self) -> PathBuf {
        self.flags["--state-dir"].clone().into()
    }

    /// Returns the socket at which the CNI plugin finds this agent. It is private, because tests share
    /// `/run`.
    pub fn cni_socket(&self) -> PathBuf {
        self.flags["--cni-socket"].clone().into()
    }

    /// Returns the arguments that uninstall this agent. They name every path, since the defaults are
    /// the host's.
    pub fn uninstall_arguments(&self) -> Vec<OsString> {
        let path = |flag: &str| {
            let unused = || self.netns.dir().join("unused").into();
            [flag.into(), self.flags.get(flag).cloned().unwrap_or_else(unused)]
        };
        let paths = [
            "--state-dir",
            "--cni-socket",
            "--cni-conf-dir",
            "--cni-bin-dir",
            "--cni-cache-dir",
        ]
        .map(path);
        ["uninstall".into()]
            .into_iter()
            .chain(paths.into_iter().flatten())
            .collect()
    }

    /// Starts the process, and does not wait for it.
    pub fn start(&self) -> Agent {
        let listen = match self.flags.get("--listen") {
            Some(given) => given
                .to_string_lossy()
                .parse()
                .expect("--listen is an address and a port"),
            None => fresh_address(),
        };
        let process = self.clone().flag("--listen", listen.to_string()).spawn();
        Agent {
            process: Mutex::new(process),
            client: Client::plain(&self.netns),
            listen,
        }
    }

    /// Starts `uninstall --stay` for this agent. It is watched as an agent is.
    pub fn start_uninstaller(&self) -> Agent {
        let listen = fresh_address();
        let mut command = self.command();
        command
            .args(self.uninstall_arguments())
            .args(["--stay", "--listen", &listen.to_string()]);
        let process = Process::spawn(&format!("uninstall in {}", self.netns.name()), &mut command);
        Agent {
            process: Mutex::new(process),
            client: Client::plain(&self.netns),
            listen,
        }
    }

    /// Starts an agent that must refuse to run, with exit code 2, and returns what it printed.
    #[track_caller]
    pub fn startup_error(&self) -> String {
        let mut process = self.spawn();
        assert_eq!(process.wait(TIMEOUT).code(), Some(2), "with {:?}", self.flags);
        process.output()
    }

    fn command(&self) -> Command {
        let mut command = self.netns.command(&self.program);
        // The developer's own cluster, proxy and settings are no part of the test.
        for name in [
            "KUBECONFIG",
            "HTTPS_PROXY",
            "https_proxy",
            "RUST_LOG",
            "FAIRLEAD_INSTALL_CNI",
        ] {
            command.env_remove(name);
        }
        command.envs(&self.env).args(&self.leading_args);
        command
    }

    fn spawn(&self) -> Process {
        let mut command = self.command();
        command.arg("agent").args(&self.switches);
        for (name, value) in &self.flags {
            command.arg(name).arg(value);
        }
        Process::spawn(&format!("the agent in {}", self.netns.name()), &mut command)
    }
}

fn fresh_address() -> SocketAddr {
    SocketAddr::from((Ipv4Addr::LOCALHOST, NEXT_PORT.fetch_add(1, Ordering::Relaxed)))
}

/// A started agent. It is killed on drop, and its log is printed if the test is panicking.
#[derive(Debug)]
pub struct Agent {
    process: Mutex<Process>,
    client: Client,
    listen: SocketAddr,
}

impl Agent {
    pub fn listen(&self) -> SocketAddr {
        self.listen
    }

    pub fn pid(&self) -> u32 {
        self.process().pid()
    }

    /// Fetches a path such as `/readyz`, first waiting for the agent to listen.
    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        let url = format!("http://{}{path}", self.listen);
        wait_for(&format!("the agent to answer at {url}"), TIMEOUT, || {
            self.assert_running();
            self.client.send("GET", &url, &[], "").ok()
        })
    }

    #[track_caller]
    pub fn is_ready(&self) -> bool {
        self.get("/readyz").status == 200
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        wait_until("the agent to be ready", TIMEOUT, || self.is_ready());
    }

    /// Sums the samples that match `name` or `name{label="value",…}`. Returns `None` if there are none.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> Option<f64> {
        sum_samples(&self.get("/metrics").body, selector)
    }

    /// Returns all that the agent has printed so far.
    pub fn output(&self) -> String {
        self.process().output()
    }

    /// Returns the JSON records printed so far. Other lines, such as Wine's, are left out.
    pub fn logs(&self) -> Vec<Value> {
        self.output()
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .filter(Value::is_object)
            .collect()
    }

    /// Waits for a JSON record that holds each of `words`, in any of its values.
    #[track_caller]
    pub fn wait_for_log(&self, words: &[&str]) -> Value {
        wait_for(&format!("a log record with {words:?}"), TIMEOUT, || {
            self.logs()
                .into_iter()
                .find(|record| words.iter().all(|word| mentions(record, word)))
        })
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal);
    }

    #[track_caller]
    pub fn wait_exit(&self) -> ExitStatus {
        self.process().wait(TIMEOUT)
    }

    /// Sends SIGTERM, and waits for the exit.
    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait_exit()
    }

    /// Sends SIGKILL, and waits for the exit.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.wait_exit();
    }

    #[track_caller]
    pub fn assert_running(&self) {
        let status = self.process().exit_status();
        assert!(status.is_none(), "the agent has ended: {status:?}");
    }

    fn process(&self) -> MutexGuard<'_, Process> {
        self.process
            .lock()
            .expect("no earlier use of the process has failed")
    }
}

fn mentions(value: &Value, word: &str) -> bool {
    match value {
        Value::String(text) => text.contains(word),
        Value::Array(items) => items.iter().any(|item| mentions(item, word)),
        Value::Object(fields) => fields.values().any(|field| mentions(field, word)),
        other => other.to_string().contains(word),
    }
}

pub fn sum_samples(exposition: &str, selector: &str) -> Option<f64> {
    let (wanted_name, wanted_labels) = split_series(selector);
    let samples = exposition.lines().filter_map(|line| {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = split_series(series);
        let matches = name == wanted_name && wanted_labels.iter().all(|label| labels.contains(label));
        matches.then(|| value.parse::<f64>().expect("a sample's value is a number"))
    });
    samples.reduce(|sum, sample| sum + sample)
}

fn split_series(series: &str) -> (&str, Vec<&str>) {
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    (name, labels.trim_end_matches('}').split_terminator(',').collect())
}

#[cfg(test)]
mod tests {
    use super::sum_samples;

    #[test]
    fn a_selector_sums_the_samples_that_have_its_name_and_labels() {
        let exposition = "# HELP writes_total Writes 9\n\
            writes_total{role=\"snat\",result=\"ok\"} 2\n\
            writes_total{role=\"policy\",result=\"ok\"} 3\n\
            writes_total_bytes 100\n";
        assert_eq!(sum_samples(exposition, "writes_total"), Some(5.0));
        assert_eq!(
            sum_samples(exposition, r#"writes_total{result="ok",role="snat"}"#),
            Some(2.0)
        );
        assert_eq!(sum_samples(exposition, r#"writes_total{result="error"}"#), None);
        assert_eq!(sum_samples(exposition, "writes"), None);
    }
}
