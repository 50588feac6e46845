//! Bare lists and watches, as baselines. curl makes them, so that they do not depend on how the harness
//! was compiled.
//!
//! Like the agent, curl accepts gzip, and uses HTTP/2 with the real server and HTTP/1.1 with the generator.
//! The agent also reads the resource version with a list of one before each list. The baseline does not,
//! so that cost counts against the agent.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::{TIMEOUT, run};
use serde_json::Value;

use crate::fixture::Fixture;
use crate::load::{Kind, NODE, Object, PAGE_SIZE, REMOTE_PODS_PAGE_SIZE};

/// The pages of each list that the policy role reads.
pub struct Lists<'a> {
    fixture: &'a Fixture,
    urls: [Vec<String>; 5],
}

/// Tells when each change of one object arrives.
pub struct Watch {
    curl: Child,
    arrivals: Receiver<Instant>,
}

/// Watches of pods whose events nobody reads, each on a connection of its own.
pub struct Watchers(Vec<Child>);

#[derive(Clone, Copy)]
pub enum Encoding {
    Json,
    Protobuf,
}

impl Encoding {
    fn header(self) -> [&'static str; 2] {
        let accept = match self {
            Self::Json => "Accept: application/json",
            Self::Protobuf => "Accept: application/vnd.kubernetes.protobuf",
        };
        ["--header", accept]
    }
}

/// The agent's field selector for its node's pods.
pub fn local_pods() -> String {
    format!("spec.nodeName%3D{NODE}")
}

/// The agent's field selector for other nodes' pods.
pub fn remote_pods() -> String {
    format!("spec.nodeName!%3D{NODE},status.phase!%3DSucceeded,status.phase!%3DFailed")
}

impl<'a> Lists<'a> {
    /// Walks them once, so that a timed fetch need not read a page to find the next.
    pub fn find(fixture: &'a Fixture) -> Self {
        let lists = [
            (Kind::Node, format!("metadata.name%3D{NODE}"), PAGE_SIZE),
            (Kind::Namespace, String::new(), PAGE_SIZE),
            (Kind::Policy, String::new(), PAGE_SIZE),
            (Kind::Pod, local_pods(), PAGE_SIZE),
            (Kind::Pod, remote_pods(), REMOTE_PODS_PAGE_SIZE),
        ];
        let pages = |(kind, fields, limit): (Kind, String, usize)| {
            let (root, plural) = kind.path();
            let first = format!(
                "{}{root}/{plural}?fieldSelector={fields}&limit={limit}",
                fixture.api.access().0
            );
            let next = |url: &String| {
                let page = run(curl(fixture).arg(url));
                let token = page.split_once(r#""continue":""#)?.1.split_once('"')?.0;
                (!token.is_empty()).then(|| format!("{first}&continue={token}"))
            };
            std::iter::successors(Some(first.clone()), next).collect()
        };
        Self {
            fixture,
            urls: lists.map(pages),
        }
    }

    pub fn pages_of_remote_pods(&self) -> usize {
        self.urls.last().map_or(0, Vec::len)
    }

    /// All lists at once, each on one connection.
    pub fn fetch_and_discard(&self) -> Duration {
        let start = Instant::now();
        let fetch = |urls| {
            curl(self.fixture)
                .args(urls)
                .stdout(Stdio::null())
                .spawn()
                .expect("start curl")
        };
        for mut curl in self.urls.each_ref().map(fetch) {
            assert!(
                curl.wait().expect("wait for curl").success(),
                "curl could not fetch a list"
            );
        }
        start.elapsed()
    }

    /// Returns the bytes of all pages, as they were sent.
    pub fn fetch_and_count(&self, encoding: Encoding) -> f64 {
        let mut curl = curl(self.fixture);
        curl.args(encoding.header())
            .args(["--write-out", "%{size_download}\\n"]);
        for url in self.urls.iter().flatten() {
            curl.args(["--output", "/dev/null", url]);
        }
        run(&mut curl)
            .lines()
            .map(|size| size.parse::<f64>().expect("a size"))
            .sum()
    }
}

impl Watchers {
    pub fn open(fixture: &Fixture, fields: &str, encoding: Encoding, count: usize) -> Self {
        let url = format!("{}/api/v1/pods?fieldSelector={fields}", fixture.api.access().0);
        let url = watch_url(fixture, &url);
        let open = |_| {
            let mut curl = curl(fixture);
            curl.args(encoding.header())
                .args(["--dump-header", "-", "--output", "/dev/null", &url]);
            curl.stdout(Stdio::piped()).spawn().expect("start curl")
        };
        let mut watchers = Self((0..count).map(open).collect());
        for curl in &mut watchers.0 {
            let mut status = String::new();
            let headers = curl.stdout.as_mut().expect("a pipe");
            BufReader::new(headers)
                .read_line(&mut status)
                .expect("read curl's output");
            assert!(status.contains(" 200"), "a watch did not open: {status}");
        }
        watchers
    }

    pub fn pids(&self) -> Vec<u32> {
        self.0.iter().map(Child::id).collect()
    }
}

impl Drop for Watchers {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(stop);
    }
}

impl Watch {
    pub fn open(fixture: &Fixture, object: &Object) -> Self {
        let url = fixture.api.access().0 + &object.collection();
        let url = format!("{url}?fieldSelector=metadata.name%3D{}", object.name);
        let url = watch_url(fixture, &url);
        let mut curl = curl(fixture)
            .args(["--no-buffer", &url])
            .stdout(Stdio::piped())
            .spawn()
            .expect("start curl");
        let events = BufReader::new(curl.stdout.take().expect("a pipe")).lines();
        let (sender, arrivals) = mpsc::channel();
        thread::spawn(move || {
            for _ in events.map_while(Result::ok) {
                if sender.send(Instant::now()).is_err() {
                    break;
                }
            }
        });
        let watch = Self { curl, arrivals };
        // An event that changes no verdict shows that the watch has connected.
        fixture.api.touch(object);
        watch.next_arrival();
        watch
    }

    pub fn next_arrival(&self) -> Instant {
        self.arrivals
            .recv_timeout(TIMEOUT)
            .expect("an event on the bare watch")
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        stop(&mut self.curl);
    }
}

fn stop(curl: &mut Child) {
    let _ = curl.kill();
    let _ = curl.wait();
}

/// Returns the URL that watches a list from the present on.
fn watch_url(fixture: &Fixture, list_url: &str) -> String {
    let list = run(curl(fixture).arg(format!("{list_url}&limit=1")));
    let list: Value = serde_json::from_str(&list).expect("a list in JSON");
    let version = list["metadata"]["resourceVersion"]
        .as_str()
        .expect("a list has a version");
    format!("{list_url}&watch=true&resourceVersion={version}")
}

fn curl(fixture: &Fixture) -> Command {
    let mut curl = fixture.hosts.node().command("curl");
    curl.args([
        "--disable",
        "--silent",
        "--show-error",
        "--fail",
        "--fail-early",
        "--compressed",
        "--noproxy",
        "*",
    ]);
    // kube-apiserver indents its JSON for a client that calls itself curl.
    curl.args(["--user-agent", "fairlead-bench"])
        .args(fixture.api.access().1);
    curl
}
