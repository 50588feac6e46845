//! A stand-in for the kubelet's port forwarding. It speaks the same WebSocket protocol, but relays only HTTP requests.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::thread;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tungstenite::Message;
use tungstenite::handshake::server::{Request, Response};

use crate::{ApiServer, Netns};

pub const KUBELET_PORT: u16 = 10250;
const DATA: u8 = 0;
const ERROR: u8 = 1;
/// As much as a container runtime copies at a time.
const FRAME_BYTES: usize = 32 * 1024;

/// One HTTP request to a pod's port.
pub struct Call<'a> {
    pub pod: &'a str,
    pub port: u16,
    /// It is the first on its stream.
    pub is_first: bool,
    pub request: &'a str,
}

/// Serves as every node's kubelet, for a real API server. `answer` gives the bytes of an HTTP response.
pub fn start_kubelet(
    netns: &Netns,
    api: &ApiServer,
    answer: impl Fn(&Call<'_>) -> io::Result<Vec<u8>> + Send + Sync + 'static,
) {
    // The API server does not verify a kubelet's certificate, so its own will do.
    let certificate = CertificateDer::from_pem_file(api.dir().join("server.crt")).expect("a certificate");
    let key = PrivateKeyDer::from_pem_file(api.dir().join("server.key")).expect("a key");
    #[allow(deprecated, reason = "kube already brings ring")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_no_client_auth()
                .with_single_cert(vec![certificate], key)
        });
    let shared = Arc::new((Arc::new(config.expect("a TLS configuration")), answer));
    let listener = netns.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, KUBELET_PORT)));
    let listener = listener.expect("listen as the kubelet");
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let shared = shared.clone();
            thread::spawn(move || {
                let tls = ServerConnection::new(shared.0.clone()).expect("a TLS session");
                serve(StreamOwned::new(tls, connection), &shared.1);
            });
        }
    });
}

/// Serves one stream, as asked of the kubelet or of the API server, until either end closes it.
pub fn serve(connection: impl Read + Write, answer: impl Fn(&Call<'_>) -> io::Result<Vec<u8>>) {
    let mut target = String::new();
    #[allow(clippy::result_large_err, reason = "tungstenite sets the type")]
    let agree = |request: &Request, mut response: Response| {
        target = request.uri().to_string();
        let protocol = "v4.channel.k8s.io".parse().expect("a header's value");
        response.headers_mut().insert("Sec-WebSocket-Protocol", protocol);
        Ok(response)
    };
    let Some(mut socket) = tungstenite::accept_hdr(connection, agree).ok() else {
        return;
    };
    let (path, query) = target.split_once('?').expect("a query with the port");
    let pod = path
        .trim_end_matches("/portforward")
        .rsplit('/')
        .next()
        .expect("a pod");
    let port: u16 = query
        .rsplit('=')
        .next()
        .and_then(|port| port.parse().ok())
        .expect("a port");
    let frame = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [DATA, ERROR] {
        _ = socket.send(frame(channel, &port.to_le_bytes()));
    }
    let mut is_first = true;
    while let Ok(Message::Binary(bytes)) = socket.read() {
        let request = &String::from_utf8_lossy(&bytes[1..]);
        match answer(&Call {
            pod,
            port,
            is_first,
            request,
        }) {
            Ok(response) => response
                .chunks(FRAME_BYTES)
                .for_each(|part| _ = socket.send(frame(DATA, part))),
            Err(error) => {
                _ = socket.send(frame(ERROR, error.to_string().as_bytes()));
                _ = socket.close(None);
            }
        }
        is_first = false;
    }
}

/// Returns a 200 response. Each of `headers` ends in CRLF.
pub fn response(headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 200 OK\r\n{headers}Content-Length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}
