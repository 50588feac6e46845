//! Stand-ins for the agent behind the routes and for the wireserver, and a client.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::body::Body;
use fairlead_cns::api::{
    self, ApiError, Assignment, Backend, Endpoint, HostInterface, Options, PoolSummary, Update,
};
use fairlead_cns::state::Endpoints;
use fairlead_cns::wireserver::Wireserver;
use fairlead_model::ObjectName;
use fairlead_model::lease::{AddressStatus, IpRequest, Lease, Sandbox};
use fairlead_model::pool_config::{Container, Kind, Subnet};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper::{HeaderMap, Request};
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

pub const ID: &str = "3f813b02aaaaaaaa";
pub const SHORT: &str = "3f813b02-eth0";

pub fn sandbox(container: &str, interface: &str) -> Sandbox {
    Sandbox {
        container: container.into(),
        interface: interface.into(),
    }
}

pub fn ip_request(container: &str, interface: &str) -> IpRequest {
    IpRequest {
        sandbox: sandbox(container, interface),
        pod: Some(ObjectName::new("shop", "web-0")),
        desired: vec![],
    }
}

/// From a container that has both families, and no IPv6 gateway.
pub fn lease(address: &str) -> Lease {
    let container = Container {
        id: "nc".into(),
        kind: Kind::Dynamic,
        version: 0,
        blocks: vec![],
        primary: Subnet {
            address: "198.18.0.4/16".parse().unwrap(),
            gateway: "198.18.0.1".parse().ok(),
        },
        primary_v6: Some(Subnet {
            address: "2001:db8::4/64".parse().unwrap(),
            gateway: None,
        }),
        node_ip: None,
        mac_address: String::new(),
        status: String::new(),
        subnet_name: String::new(),
        subnet_arm_id: String::new(),
    };
    Lease {
        address: address.parse().unwrap(),
        container: Arc::new(container),
    }
}

#[derive(Default)]
pub struct State {
    pub leases: Vec<Lease>,
    pub acls: Vec<Value>,
    pub error: Option<ApiError>,
    pub pool_summary: PoolSummary,
    pub address_statuses: Vec<AddressStatus>,
    pub endpoints: Endpoints,
    pub requests: Vec<(IpRequest, String)>,
    pub releases: Vec<Sandbox>,
    pub observed: Vec<[&'static str; 3]>,
}

struct Fake(Mutex<State>);

impl Fake {
    fn unless_refusing(&self) -> Result<MutexGuard<'_, State>, ApiError> {
        let state = self.0.lock().unwrap();
        state.error.clone().map_or(Ok(state), Err)
    }
}

impl Backend for Fake {
    async fn request(&self, ip_request: IpRequest, ifname: String) -> Result<Assignment, ApiError> {
        let mut state = self.unless_refusing()?;
        let leases = state.leases.clone();
        state.endpoints.assign(&ip_request, &ifname, &leases);
        state.requests.push((ip_request, ifname));
        let host = HostInterface::in_subnet([192, 0, 2, 4].into(), "192.0.2.0/24".parse().unwrap()).unwrap();
        Ok(Assignment {
            leases,
            host,
            acls: state.acls.clone(),
        })
    }

    async fn release(&self, sandbox: Sandbox) -> Result<(), ApiError> {
        let mut state = self.unless_refusing()?;
        state.endpoints.release(&sandbox);
        state.releases.push(sandbox);
        Ok(())
    }

    async fn endpoint(&self, id: String) -> Option<Endpoint> {
        self.0.lock().unwrap().endpoints.get(&id)
    }

    async fn update_endpoint(&self, id: String, update: Update) -> Result<(), ApiError> {
        self.unless_refusing()
            .map(|mut state| state.endpoints.update(&id, update))
    }

    async fn delete_endpoint(&self, id: String) -> Result<bool, ApiError> {
        self.unless_refusing()
            .map(|mut state| state.endpoints.delete(&id))
    }

    async fn address_statuses(&self) -> Vec<AddressStatus> {
        self.0.lock().unwrap().address_statuses.clone()
    }

    async fn pool_summary(&self) -> PoolSummary {
        self.0.lock().unwrap().pool_summary
    }

    fn observe(&self, route: &'static str, verb: &'static str, code: &'static str, _: Duration) {
        self.0.lock().unwrap().observed.push([route, verb, code]);
    }
}

pub struct Api {
    backend: Arc<Fake>,
    router: axum::Router,
    runtime: tokio::runtime::Runtime,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

impl Api {
    pub fn new(manage_endpoint_state: bool) -> Self {
        let pool_summary = PoolSummary {
            containers: 1,
            families: 1,
        };
        let state = State {
            leases: vec![lease("198.18.0.17")],
            pool_summary,
            ..State::default()
        };
        let backend = Arc::new(Fake(Mutex::new(state)));
        let router = api::router(
            Arc::clone(&backend),
            Options {
                manage_endpoint_state,
            },
        );
        Self {
            backend,
            router,
            runtime: runtime(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.backend.0.lock().unwrap()
    }

    pub fn send(&self, method: &str, path: &str, body: impl Into<Body>) -> Answer {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .body(body.into())
            .unwrap();
        self.runtime.block_on(async {
            let reply = TowerToHyperService::new(self.router.clone())
                .call(request)
                .await
                .unwrap();
            let (head, body) = reply.into_parts();
            let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
            Answer {
                status: head.status.as_u16(),
                headers: head.headers,
                text,
            }
        })
    }

    /// Expects HTTP 200.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let answer = self.send(method, path, body.to_string());
        assert_eq!(answer.status, 200, "{}", answer.text);
        assert_eq!(answer.headers["content-type"], "application/json; charset=UTF-8");
        serde_json::from_str(&answer.text).unwrap()
    }
}

pub fn http_ok(body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(),
        body,
    ]
    .concat()
}

/// Sends `reply` to one caller on loopback, and yields its request once it has hung up.
pub async fn wireserver(reply: Vec<u8>) -> (Wireserver, JoinHandle<String>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let client =
        Wireserver::new(listener.local_addr().unwrap().to_string()).with_timeout(fairlead_testkit::TIMEOUT);
    let server = tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n")
            && stream.read_buf(&mut request).await.is_ok_and(|read| read > 0)
        {}
        _ = stream.write_all(&reply).await;
        _ = stream.read_to_end(&mut Vec::new()).await;
        String::from_utf8(request).unwrap()
    });
    (client, server)
}
