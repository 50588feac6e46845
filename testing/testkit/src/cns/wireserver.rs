//! A stand-in for Azure's wireserver, on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use serde_json::json;

use crate::Netns;

const INTERFACES: &str = r#"<Interfaces><Interface MacAddress="020000000001" IsPrimary="true">
<IPSubnet Prefix="198.51.100.0/24"><IPAddress Address="198.51.100.4" IsPrimary="true"/></IPSubnet>
</Interface></Interfaces>"#;

#[derive(Debug)]
pub struct Wireserver {
    address: SocketAddr,
    versions: Arc<Mutex<BTreeMap<String, u32>>>,
    netns: Netns,
}

impl Wireserver {
    /// It starts with no container programmed, and stops answering once it is dropped.
    pub fn start(netns: &Netns) -> Self {
        let listener = netns
            .enter(|| TcpListener::bind("127.0.0.1:0"))
            .expect("listen on loopback");
        let address = listener.local_addr().expect("a bound address");
        let server = Self {
            address,
            versions: Arc::default(),
            netns: netns.clone(),
        };
        let versions = Arc::downgrade(&server.versions);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(versions) = versions.upgrade() else {
                    return;
                };
                answer(&stream, &lock(&versions).clone());
            }
        });
        server
    }

    pub fn address(&self) -> String {
        self.address.to_string()
    }

    pub fn program(&self, container: &str, version: u32) {
        lock(&self.versions).insert(container.into(), version);
    }
}

impl Drop for Wireserver {
    fn drop(&mut self) {
        self.versions = Arc::default();
        _ = self.netns.enter(|| TcpStream::connect(self.address));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn answer(mut stream: &TcpStream, versions: &BTreeMap<String, u32>) {
    let head: String = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let containers = versions
        .iter()
        .map(|(id, version)| json!({"networkContainerId": id, "version": version.to_string()}));
    let body = match head.contains("getinterfaceinfov1") {
        true => INTERFACES.into(),
        false => {
            json!({"httpStatusCode": "200", "networkContainers": containers.collect::<Vec<_>>()}).to_string()
        }
    };
    _ = write!(
        stream,
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
}
