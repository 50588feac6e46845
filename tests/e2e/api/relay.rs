//! A stand-in for what lies between a node and the API server: a load balancer, or a proxy.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use fairlead_testkit::Netns;

use super::Cluster;

/// It is in the API server's certificate, and is not loopback, which is never proxied.
pub const SERVER_IP: &str = "198.19.0.1";
const MAX_CONNECTIONS: usize = 200;

#[derive(Clone, Copy)]
pub enum Protocol {
    Tcp,
    /// Plain TCP to this port on loopback, in place of the API server's.
    TcpTo(u16),
    HttpConnect,
    Socks5,
}

#[derive(Default)]
pub struct Connection {
    /// What the client asked a proxy for.
    pub request: String,
    /// The connection stays open and takes all that is sent, so TCP itself sees nothing wrong.
    pub is_black_holed: AtomicBool,
}

/// Whatever it is asked for, it connects to the test's API server.
pub struct Relay {
    pub port: u16,
    connections: Arc<Mutex<Vec<Arc<Connection>>>>,
}

impl Relay {
    pub fn start(netns: &Netns, protocol: Protocol) -> Self {
        let listener = netns.enter(|| TcpListener::bind("0.0.0.0:0").unwrap());
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            connections: Arc::default(),
        };
        let connections = relay.connections.clone();
        let accept = move || {
            for client in listener.incoming().flatten().take(MAX_CONNECTIONS) {
                let connections = connections.clone();
                thread::spawn(move || serve(client, protocol, &connections));
            }
        };
        // A thread is in the network namespace of the one that starts it.
        netns.enter(|| drop(thread::spawn(accept)));
        relay
    }

    pub fn connections(&self) -> Vec<Arc<Connection>> {
        self.connections.lock().unwrap().clone()
    }
}

impl Cluster {
    /// A kubeconfig whose server is this port of [`SERVER_IP`].
    pub fn kubeconfig_via(&self, port: u16, proxy_url: Option<&str>) -> PathBuf {
        self.fixture
            .netns()
            .run(&format!("ip address replace {SERVER_IP}/32 dev lo"));
        let proxy_url = proxy_url
            .map(|url| format!("\n    proxy-url: {url}"))
            .unwrap_or_default();
        let text = fs::read_to_string(self.api.kubeconfig()).unwrap();
        let path = self.fixture.netns().dir().join("relayed.kubeconfig");
        fs::write(
            &path,
            text.replace("127.0.0.1:6443", &format!("{SERVER_IP}:{port}{proxy_url}")),
        )
        .unwrap();
        path
    }
}

fn serve(client: TcpStream, protocol: Protocol, connections: &Mutex<Vec<Arc<Connection>>>) -> io::Result<()> {
    let connection = Arc::new(Connection {
        request: handshake(&client, protocol)?,
        ..Connection::default()
    });
    connections.lock().unwrap().push(connection.clone());
    let port = if let Protocol::TcpTo(port) = protocol {
        port
    } else {
        6443
    };
    let server = TcpStream::connect(("127.0.0.1", port))?;
    thread::scope(|scope| {
        scope.spawn(|| forward(&client, &server, &connection));
        forward(&server, &client, &connection);
    });
    Ok(())
}

fn handshake(mut client: &TcpStream, protocol: Protocol) -> io::Result<String> {
    match protocol {
        Protocol::Tcp | Protocol::TcpTo(_) => Ok(String::new()),
        Protocol::HttpConnect => {
            let lines = BufReader::new(client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            Ok(head.join("\n"))
        }
        Protocol::Socks5 => {
            // RFC 1928: a greeting with one method, and a request for an IPv4 address.
            client.read_exact(&mut [0; 3])?;
            client.write_all(&[5, 0])?;
            let mut request = [0; 10];
            client.read_exact(&mut request)?;
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
            let [.., a, b, c, d, high, low] = request;
            Ok(format!("{a}.{b}.{c}.{d}:{}", u16::from_be_bytes([high, low])))
        }
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, connection: &Connection) {
    let is_live = || !connection.is_black_holed.load(Ordering::Relaxed);
    let mut buffer = [0; 16 * 1024];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_live() && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if is_live() {
        _ = to.shutdown(Shutdown::Both);
    }
}
