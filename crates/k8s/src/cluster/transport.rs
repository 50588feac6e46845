//! The HTTP stack under the API client.
//!
//! `kube`'s own stack speaks only HTTP/1.1 and has no keep-alive, so it cannot tell a quiet watch from a
//! dead connection. This one prefers HTTP/2 and sends pings, as client-go does. It retries nothing.

use std::env::consts::{ARCH, OS};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes};
use hyper::header::{HeaderValue, UPGRADE, USER_AGENT};
use hyper::{Request, Response, Uri, Version};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::Config;
use kube::client::ConfigExt;
use tokio::net::TcpStream;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_http::decompression::DecompressionLayer;
use tower_http::timeout::TimeoutBody;

const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// A connection can have been dead for this long by the time that it fails.
pub(super) const DEAD_CONNECTION_TIMEOUT: Duration = PING_INTERVAL.saturating_add(PING_TIMEOUT);
/// When a watch turns out to be dead, no idle connection from before is left to be tried.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// It covers the proxy and the TLS handshake too.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The API server itself gives up on a request after 60 s.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(65);
/// The API server ends a watch before this.
const MAX_WATCH_SILENCE: Duration = Duration::from_secs(300);

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub(super) fn client(mut config: Config, proxy: Option<Intercept>) -> Result<kube::Client, BoxError> {
    let user_agent = format!("fairlead/{} ({OS}/{ARCH})", env!("CARGO_PKG_VERSION"));
    config
        .headers
        .push((USER_AGENT, HeaderValue::try_from(user_agent)?));

    let tls_config = config.rustls_client_config()?;
    let tcp = connector(&config, proxy)?;
    let build = |allows_http2: bool| -> Result<_, BoxError> {
        let mut tls = HttpsConnectorBuilder::new()
            .with_tls_config(tls_config.clone())
            .https_or_http();
        if let Some(name) = config.tls_server_name.clone() {
            tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
        }
        let tls = if allows_http2 {
            tls.enable_all_versions().wrap_connector(tcp.clone())
        } else {
            tls.enable_http1().wrap_connector(tcp.clone())
        };
        Ok(hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(BoxCloneSyncService::new(Timeout::new(tls, CONNECT_TIMEOUT))))
    };
    let usual = build(true)?;
    // Port forwarding upgrades to a WebSocket, which the API server offers only over HTTP/1.1.
    let for_upgrades = build(false)?;
    let http = service_fn(move |request: Request<kube::client::Body>| {
        let is_upgrade = request.headers().contains_key(UPGRADE);
        if is_upgrade { &for_upgrades } else { &usual }.request(request)
    });

    let service = ServiceBuilder::new()
        .map_response(|response: Response<_>| {
            // HTTP/1.1 has no pings, so a watch that is silent for long is replaced.
            let silence = if response.version() < Version::HTTP_2 {
                DEAD_CONNECTION_TIMEOUT
            } else {
                MAX_WATCH_SILENCE
            };
            response.map(|body| as_utf8(TimeoutBody::new(silence, body)))
        })
        .timeout(RESPONSE_TIMEOUT)
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, config.default_namespace))
}

/// Opens a stream to the API server, through the proxy if there is one.
fn connector(config: &Config, proxy: Option<Intercept>) -> Result<Connector, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // It is divided among the server's addresses, so that one that is down does not use it all.
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let Some(proxy) = proxy else {
        return Ok(Connector::new(
            tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from),
        ));
    };
    if matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return Ok(Connector::new(
            socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from),
        ));
    }
    let mut tunnel = Tunnel::new(
        proxy.uri().clone(),
        config.rustls_https_connector_with_connector(tcp)?,
    );
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(Connector::new(tunnel.map_err(BoxError::from)))
}

/// The API server stores bytes that are not UTF-8 in `managedFields`, and sends them on. `kube` would
/// refuse the whole list for one such object.
fn as_utf8<B: Body<Data = Bytes>>(body: B) -> impl Body<Data = Bytes, Error = B::Error> {
    let mut decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
    body.map_frame(move |frame| {
        frame.map_data(|bytes| {
            let mut text =
                String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
            _ = decoder.decode_to_string(&bytes, &mut text, false);
            // The room for replacements is twice the text, and a page's frames are all held at once.
            text.shrink_to_fit();
            Bytes::from(text)
        })
    })
}
