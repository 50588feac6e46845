//! The plugin against a stand-in for the agent's socket.

mod fuzz;
mod ipam;
mod restart;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::plugin::{self, Outcome};
use crate::wire::{self, Attachment, Leased, Reply, Request};

struct StandIn {
    socket: PathBuf,
    received: Receiver<Request>,
    _dir: TempDir,
}

impl StandIn {
    fn answering(reply: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("agent.sock");
        let (sender, received) = mpsc::channel();
        let listener = UnixListener::bind(&socket).unwrap();
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let mut line = Vec::new();
                if BufReader::new(&stream).read_until(b'\n', &mut line).unwrap() == 0 {
                    return;
                }
                let request = wire::decode(&line).unwrap();
                let reply = wire::encode(&reply(&request)).unwrap();
                sender.send(request).unwrap();
                stream.write_all(&reply).unwrap();
            }
        });
        Self {
            socket,
            received,
            _dir: dir,
        }
    }

    /// Grants everything, with an address of each family.
    fn willing() -> Self {
        Self::answering(|request| match request {
            Request::Allocate(_) => leased(&[("198.18.0.5/24", "198.18.0.1"), ("2001:db8::5/64", "")]),
            _ => Reply::Done,
        })
    }

    fn received(&self) -> Vec<Request> {
        self.received.try_iter().collect()
    }
}

impl Drop for StandIn {
    /// A connection that says nothing ends its thread.
    fn drop(&mut self) {
        _ = UnixStream::connect(&self.socket);
    }
}

fn leased(addresses: &[(&str, &str)]) -> Reply {
    let one = |(address, gateway): &(&str, &str)| Leased {
        address: address.parse().unwrap(),
        gateway: gateway.parse().ok(),
    };
    Reply::Leased {
        addresses: addresses.iter().map(one).collect(),
    }
}

fn attachment() -> Attachment {
    Attachment {
        container: "c1".into(),
        interface: "eth0".into(),
    }
}

#[derive(Clone, Debug)]
struct Call {
    environment: BTreeMap<String, String>,
    config: Value,
}

impl Call {
    /// As `ptp` calls its IPAM plugin.
    fn from_ptp(socket: &Path) -> Self {
        let ipam = json!({"type": "fairlead", "socket": socket, "waitSeconds": 0});
        let config = json!({"cniVersion": "1.1.0", "name": "pods", "type": "ptp", "ipam": ipam});
        (Self {
            environment: BTreeMap::new(),
            config,
        })
        .env("CNI_CONTAINERID", "c1")
        .env("CNI_IFNAME", "eth0")
        .env("CNI_NETNS", "/nowhere/c1")
        .env(
            "CNI_ARGS",
            "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web-0;K8S_POD_UID=u1",
        )
    }

    fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.insert(name.into(), value.into());
        self
    }

    fn with(mut self, path: &str, value: Value) -> Self {
        *path
            .split(' ')
            .fold(&mut self.config, |config, key| &mut config[key]) = value;
        self
    }

    fn run(&self, command: &str) -> Outcome {
        self.run_on(command, self.config.to_string().as_bytes())
    }

    fn run_on(&self, command: &str, input: &[u8]) -> Outcome {
        plugin::run(&self.clone().env("CNI_COMMAND", command).environment, input)
    }

    #[track_caller]
    fn fails(&self, command: &str, code: u64, words: &str) {
        let Outcome { success, output, .. } = self.run(command);
        let output = output.unwrap_or_default();
        assert!(
            !success && output["code"] == code && output["msg"].to_string().contains(words),
            "{output}"
        );
    }

    #[track_caller]
    fn succeeds(&self, command: &str) {
        assert_eq!(
            self.run(command),
            Outcome {
                success: true,
                output: None,
                warning: None
            }
        );
    }
}
