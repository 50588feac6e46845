//! A new, isolated pod's request for an address, which returns once its rules are in force.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::cns;
use serde_json::{Value, json};

use super::Figures;
use crate::Context;
use crate::fixture::Fixture;
use crate::load::{Load, NODE, OPEN_PORT, Object, STRANGER};
use crate::pod::Pod;
use crate::report::{Figure, Target, median, millis, percentile};

/// A runtime takes longer than this to make a sandbox, and so to ask.
const PAUSE: Duration = Duration::from_millis(20);
/// Above the serial numbers of the load's own pods.
const FIRST_SERIAL: usize = 1 << 40;

/// A pod of the probe app `server`.
struct NewPod<'a> {
    fixture: &'a Fixture,
    serial: usize,
    uid: String,
}

pub fn measure(context: &Context<'_>) -> Figures {
    let (rounds, burst) = context.size((200, 100), (2, 4));
    // With the burst, the node is then full.
    let fixture = context.fixture(Load {
        local_pods: context.size(150, 10),
        ..context.standard_load()
    })?;
    let _agent = fixture.start_with_all_roles();
    let pods: Vec<_> = (0..burst)
        .map(|number| NewPod::create(&fixture, FIRST_SERIAL + number))
        .collect();

    let serial = |round: usize, request: fn(&NewPod<'_>) -> (Duration, String)| {
        let pod = &pods[round % burst];
        thread::sleep(PAUSE);
        let (took, address) = request(pod);
        if round < 2 {
            assert_isolated(&fixture, &address);
        }
        let saved = pod.saved().expect("the assignment is saved");
        pod.release();
        assert_eq!(pod.saved(), None, "the next request would be a mere repeat");
        thread::sleep(PAUSE);
        (
            millis(took),
            millis(synced_write(fixture.hosts.node().dir(), saved.as_bytes()).expect("write a file")),
        )
    };
    thread::sleep(10 * PAUSE);
    let (cold, _) = serial(0, |pod| pod.request_with_uid());
    let (warm, writes): (Vec<_>, Vec<_>) = (1..=rounds)
        .map(|n| serial(n, |pod| pod.request_with_uid()))
        .unzip();
    let by_name: Vec<_> = (0..rounds / 2)
        .map(|round| serial(round, |pod| pod.request_by_name()).0)
        .collect();

    let together = Barrier::new(burst);
    let answers: Vec<_> = thread::scope(|scope| {
        let spawn_request = |pod| {
            let together = &together;
            scope.spawn(move || {
                together.wait();
                NewPod::request_with_uid(pod)
            })
        };
        let asking: Vec<_> = pods.iter().map(spawn_request).collect();
        asking
            .into_iter()
            .map(|thread| thread.join().expect("an address"))
            .collect()
    });
    let addresses: BTreeSet<_> = answers.iter().map(|(_, address)| address).collect();
    assert_eq!(addresses.len(), burst, "an address was given twice");
    let slowest = answers.iter().map(|(took, _)| millis(*took)).fold(0.0, f64::max);
    for pod in &pods {
        fixture.api.delete(pod.object());
    }

    Ok(vec![
        Figure::new("serial and warm, p99", percentile(&warm, 99), "ms")
            .with_baseline("one synced write", percentile(&writes, 99))
            .target(Target::AboveBaseline(5.0)),
        Figure::new("serial and warm, median", median(&warm), "ms")
            .with_baseline("one synced write", median(&writes)),
        Figure::new("cold: the first after a start", cold, "ms"),
        Figure::new("with an API look-up, p99", percentile(&by_name, 99), "ms"),
        Figure::new(format!("the slowest of {burst} at once"), slowest, "ms"),
    ])
}

impl<'a> NewPod<'a> {
    fn create(fixture: &'a Fixture, serial: usize) -> Self {
        let pod = Self {
            fixture,
            serial,
            uid: String::new(),
        };
        Self {
            uid: fixture.api.create(pod.object()),
            ..pod
        }
    }

    fn object(&self) -> Object {
        let serial = self.serial;
        let name = &self.container();
        Pod {
            serial,
            namespace: "probe",
            name,
            app: "server",
            tier: "probe",
            node: NODE,
            address: None,
        }
        .object()
    }

    /// Returns the container ID, which is also the pod's name.
    fn container(&self) -> String {
        format!("{:x}", self.serial.reverse_bits())
    }

    /// Requests as our own plugin does, which gets the pod's UID from the runtime.
    fn request_with_uid(&self) -> (Duration, String) {
        let name = self.container();
        let (took, reply) = self.call_cni_socket(json!({"command": "allocate", "network": "pods",
            "pod": {"namespace": "probe", "name": name}, "uid": self.uid}));
        (took, address_in(&reply, "/addresses/0/address"))
    }

    /// Each way of asking has its own way of releasing.
    fn release(&self) {
        self.call_cni_socket(json!({"command": "release"}));
        cns::Plugin::new(self.fixture.hosts.node()).release(&self.container());
    }

    /// The agent's state file, if an address has an owner there.
    fn saved(&self) -> Option<String> {
        let saved =
            fs::read_to_string(self.fixture.spec.state_dir().join("ipam.json")).expect("read the state");
        (!saved.contains(r#""owners":[]"#)).then_some(saved)
    }

    fn call_cni_socket(&self, mut request: Value) -> (Duration, String) {
        request["version"] = 1.into();
        request["attachment"] = json!({"container": self.container(), "interface": "eth0"});
        let request = format!("{request}\n");
        let mut reply = String::new();
        let start = Instant::now();
        let mut socket = UnixStream::connect(self.fixture.spec.cni_socket()).expect("reach the agent");
        socket.write_all(request.as_bytes()).expect("ask the agent");
        BufReader::new(socket)
            .read_line(&mut reply)
            .expect("read the reply");
        (start.elapsed(), reply)
    }

    /// Requests as Azure's plugins do, which leaves the agent to find the UID.
    fn request_by_name(&self) -> (Duration, String) {
        let mut body = cns::request(&self.container(), &self.container());
        body["orchestratorContext"]["podNamespace"] = "probe".into();
        let body = body.to_string();
        let head = "POST /network/requestipconfigs HTTP/1.0\r\nHost: localhost:10090\r\nContent-Length";
        let request = format!("{head}: {}\r\n\r\n{body}", body.len());
        self.fixture.hosts.node().enter(|| {
            let mut reply = String::new();
            let start = Instant::now();
            let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, 10090)).expect("reach the agent");
            socket.write_all(request.as_bytes()).expect("ask the agent");
            socket.read_to_string(&mut reply).expect("read the reply");
            let body = reply.split_once("\r\n\r\n").unwrap_or_default().1;
            (
                start.elapsed(),
                address_in(body, "/podIPInfo/0/PodIPConfig/IPAddress"),
            )
        })
    }
}

fn address_in(reply: &str, pointer: &str) -> String {
    let json: Value = serde_json::from_str(reply).unwrap_or_default();
    let address = json
        .pointer(pointer)
        .and_then(Value::as_str)
        .and_then(|text| text.split('/').next());
    address
        .unwrap_or_else(|| panic!("no address in {reply}"))
        .to_owned()
}

fn assert_isolated(fixture: &Fixture, address: &str) {
    let mut explain = fixture.hosts.node().command(&fixture.fairlead);
    explain.args([
        "explain",
        "--live",
        "--port",
        &format!("{OPEN_PORT}/udp"),
        "--to",
        address,
    ]);
    let output = explain
        .args(["--from", &STRANGER.to_string()])
        .output()
        .expect("run explain");
    assert_eq!(
        output.status.code(),
        Some(1),
        "the table must already shut a stranger out: {output:?}"
    );
}

/// Times the least work that replaces a file durably.
fn synced_write(dir: &Path, contents: &[u8]) -> io::Result<Duration> {
    let start = Instant::now();
    let temporary = dir.join("temporary");
    let mut file = File::create(&temporary)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(temporary, dir.join("synced"))?;
    File::open(dir)?.sync_all()?;
    Ok(start.elapsed())
}
