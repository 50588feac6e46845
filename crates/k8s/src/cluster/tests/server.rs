//! The stand-in API server, and a watch that follows it.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fairlead_model::Change;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::Report;
use crate::cluster::list::List;
use crate::cluster::transport;

#[derive(Clone, Debug)]
pub struct Request {
    /// The request line and the headers.
    pub head: String,
    pub time: Instant,
}

impl Request {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.head
            .split(['?', '&', ' '])
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn is_watch(&self) -> bool {
        self.parameter("watch").is_some()
    }

    /// It asks only for the server's resource version.
    pub fn is_version_check(&self) -> bool {
        self.parameter("limit") == Some("1")
    }

    pub fn is_page(&self) -> bool {
        !self.is_watch() && !self.is_version_check()
    }

    pub fn is_from_cache(&self) -> bool {
        self.parameter("resourceVersionMatch") == Some("NotOlderThan")
    }
}

pub enum Answer {
    /// It is compressed if the request allows that.
    Body(Vec<u8>),
    /// These events, after which the watch stays open.
    Watch(String),
    Status(u16),
    Throttled {
        retry_after: u64,
    },
}

pub struct Server {
    pub client: kube::Client,
    runtime: Runtime,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `answer` is given each request, and those before it.
    pub fn start(answer: impl Fn(&Request, &[Request]) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || {
            let mut open_watches = Vec::new();
            for stream in listener.incoming().flatten().take(100) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let request = Request {
                    head: head.join("\n"),
                    time: Instant::now(),
                };
                let answer = answer(&request, &log.lock().unwrap());
                log.lock().unwrap().push(request.clone());
                _ = reply(&stream, &request, &answer);
                open_watches.extend(matches!(answer, Answer::Watch(_)).then_some(stream));
            }
        });
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let config = kube::Config::new(url.parse().unwrap());
        let client = runtime.block_on(async { transport::client(config, None).unwrap() });
        Self {
            client,
            runtime,
            requests,
        }
    }

    pub fn requests(&self, filter: impl Fn(&Request) -> bool) -> Vec<Request> {
        self.requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| filter(request))
            .cloned()
            .collect()
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime
            .block_on(async { tokio::time::timeout(Duration::from_secs(25), work).await.unwrap() })
    }

    /// Follows the list until it has reported changes this many times.
    pub fn follow<K, T>(&self, list: &List<K, T>, count: usize) -> Collected {
        let (reports, mut received) = mpsc::channel(1);
        let mut collected = Collected::default();
        let collect = async {
            while collected.changes.len() < count {
                match received.recv().await.unwrap() {
                    Report::Changes { mut changes, .. } => collected.changes.push(changes.pop()),
                    Report::Failure { message, .. } => collected.failures.push(message),
                    Report::Unreadable { objects, .. } => collected.unreadable.push(objects),
                    Report::Stale { .. } => collected.stale += 1,
                    Report::Unsupported(_) | Report::LastKnown(_) => unreachable!(),
                }
            }
        };
        self.run(async {
            tokio::select! {
                () = list.follow(&reports) => unreachable!(),
                () = collect => {}
            }
        });
        collected
    }
}

#[derive(Default)]
pub struct Collected {
    /// `None` says only that the watch runs again.
    pub changes: Vec<Option<Change>>,
    pub failures: Vec<String>,
    pub unreadable: Vec<Vec<String>>,
    pub stale: usize,
}

fn reply(mut stream: &TcpStream, request: &Request, answer: &Answer) -> std::io::Result<()> {
    let mut start =
        |code, header: &str| write!(stream, "HTTP/1.1 {code} -\r\n{header}Connection: close\r\n\r\n");
    match answer {
        Answer::Body(body) if request.head.contains("accept-encoding: gzip") => {
            start(200, "Content-Encoding: gzip\r\n")?;
            GzEncoder::new(stream, Compression::fast()).write_all(body)
        }
        Answer::Body(body) => start(200, "").and_then(|()| stream.write_all(body)),
        Answer::Watch(events) => start(200, "").and_then(|()| stream.write_all(events.as_bytes())),
        Answer::Status(code) => start(*code, "").and_then(|()| write!(stream, "{}", status(*code))),
        Answer::Throttled { retry_after } => {
            start(429, &format!("Retry-After: {retry_after}\r\n"))?;
            write!(stream, "too many requests")
        }
    }
}

pub fn status(code: u16) -> Value {
    json!({"kind": "Status", "code": code, "message": "refused"})
}

pub fn page(version: u64, items: impl IntoIterator<Item = Value>, next: &str) -> Answer {
    let metadata = json!({"resourceVersion": version.to_string(), "continue": next});
    Answer::Body(
        json!({"metadata": metadata, "items": Value::from_iter(items)})
            .to_string()
            .into(),
    )
}

pub fn event(kind: &str, object: &Value) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

pub fn pod(name: &str, version: u64) -> Value {
    json!({"metadata": {"namespace": "shop", "name": name, "uid": name, "resourceVersion": version.to_string()}})
}

/// The names in a whole list of local pods.
pub fn listed_pods(change: &Option<Change>) -> Vec<String> {
    let Some(Change::LocalPods(fairlead_model::Delta::Replace(pods))) = change else {
        panic!("{change:?}")
    };
    pods.iter().map(|pod| pod.name.name.to_string()).collect()
}
