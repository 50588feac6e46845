//! What the kernel says of memory, CPU time and traffic.

use std::fs;
use std::time::Duration;

use fairlead_testkit::Netns;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

/// The unit of times in /proc, which Linux fixes.
const TICK: Duration = Duration::from_millis(10);

/// That of all its threads, and of the children that it has waited for.
pub fn cpu_time(pid: u32) -> Duration {
    let own = clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).and_then(clock_gettime);
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).expect("a running process");
    let after_name = stat.rsplit_once(") ").expect("a name in brackets").1;
    // cutime and cstime, the fields 16 and 17.
    let ticks = after_name
        .split(' ')
        .skip(13)
        .take(2)
        .map(|field| field.parse::<u32>().expect("a number"));
    Duration::from(own.expect("read a process's clock")) + TICK * ticks.sum()
}

/// What these processes have received on their open connections to the real API server, TLS included.
pub fn bytes_from_server(netns: &Netns, pids: &[u32]) -> f64 {
    let sockets = netns.run("ss --no-header --oneline --tcp --numeric --info --processes 'dport = :6443'");
    let received = |socket: &str| {
        let mut fields = socket.split_whitespace();
        fields.find_map(|field| field.strip_prefix("bytes_received:")?.parse::<f64>().ok())
    };
    sockets
        .lines()
        .filter(|socket| pids.iter().any(|pid| socket.contains(&format!(",pid={pid},"))))
        .filter_map(received)
        .sum()
}

/// The running processes that it has started.
pub fn children(pid: u32) -> Vec<u32> {
    let parent = |child: &u32| {
        let stat = fs::read_to_string(format!("/proc/{child}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
    };
    let entries = fs::read_dir("/proc").expect("list processes").flatten();
    let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    processes.filter(|child| parent(child) == Some(pid)).collect()
}

/// In MiB. A child that has yet to start its own program shares its parent's pages, and is not counted.
pub fn resident_with_children(pid: u32) -> f64 {
    let program = |pid: u32| fs::read_link(format!("/proc/{pid}/exe")).ok();
    let children = children(pid)
        .into_iter()
        .filter(|child| program(*child) != program(pid));
    children.chain([pid]).filter_map(resident).sum()
}

/// The value of a `name: value` line in a file under /proc.
pub fn proc_field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{file}")).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim().to_owned())
}

/// In MiB; `None` once the process has ended.
pub fn peak_resident(pid: u32) -> Option<f64> {
    mebibytes(&format!("{pid}/status"), "VmHWM")
}

/// In MiB; `None` once the process has ended.
pub fn resident(pid: u32) -> Option<f64> {
    mebibytes(&format!("{pid}/status"), "VmRSS")
}

/// In MiB, for the whole machine: the kernel keeps no count for one table or namespace.
pub fn kernel_memory() -> f64 {
    ["SUnreclaim", "VmallocUsed"]
        .iter()
        .map(|name| mebibytes("meminfo", name).expect("read meminfo"))
        .sum()
}

fn mebibytes(file: &str, name: &str) -> Option<f64> {
    Some(proc_field(file, name)?.strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}
