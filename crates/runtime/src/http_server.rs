//! An HTTP/1 server whose connections are capped and time out.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};

use crate::connections::{Activity, Connections};

/// Evicted clients may all reconnect at once, and a probe whose SYN is dropped loses a second.
const BACKLOG: u32 = 4096;
const MAX_BUFFER: usize = 32 * 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    // On Windows this option would let two programs share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn serve(listener: TcpListener, routes: Router, connections: Connections) {
    serve_only(listener, routes, connections, |_| true).await;
}

/// Closes each connection whose peer is not admitted.
pub(crate) async fn serve_only(
    listener: TcpListener,
    routes: Router,
    mut connections: Connections,
    is_admitted: fn(SocketAddr) -> bool,
) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        if !is_admitted(peer) {
            continue;
        }
        let routes = TowerToHyperService::new(routes.clone());
        let serve = |activity: Activity| {
            let service = service_fn(move |request: Request<Incoming>| {
                let activity = activity.clone();
                let response = routes.call(request.map(|body| RequestBody {
                    body,
                    activity: activity.clone(),
                }));
                async move {
                    let response = response.await;
                    activity.set_idle();
                    response
                }
            });
            http1::Builder::new()
                .max_buf_size(MAX_BUFFER)
                .serve_connection(TokioIo::new(stream), service)
        };
        connections.spawn(serve).await;
    }
}

/// Marks its connection as busy once it has been read to the end.
struct RequestBody {
    body: Incoming,
    activity: Activity,
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() {
            self.activity.set_busy();
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
