//! Runs tests of the calling binary on Debian's kernel, under QEMU. `scripts/vm/boot.sh` builds the guest.

use std::env;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::{MissingPrerequisite, Netns, Process, repo_root, run, tool};

/// Only a guest that hangs takes this long, even on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Boots once, runs the ignored tests whose names contain `filter` one at a time, and returns the console's
/// output. It panics with that output unless there are such tests and the guest reports that all passed.
#[track_caller]
pub fn run_ignored_tests(agent: &str, filter: &str) -> Result<String, MissingPrerequisite> {
    if !env::var_os("FAIRLEAD_VM_PACKAGES").is_some_and(|dir| Path::new(&dir).is_dir()) {
        return Err(MissingPrerequisite(
            "there is no kernel to boot; on x86-64 Debian, `make test` fetches it".into(),
        ));
    }
    for program in ["qemu-system-x86_64", "strip", "nft", "xtables-nft-multi"] {
        tool(program)?;
    }
    let tests = env::current_exe().expect("find the test binary");
    let list = run(Command::new(&tests).args(["--ignored", "--list", filter]));
    let count = list.lines().filter(|line| line.ends_with(": test")).count();
    assert!(count > 0, "no ignored test matches {filter}");

    // Every process in the namespace ends with the test, even if the test is killed.
    let netns = Netns::new("vm")?;
    let mut boot = netns.command(repo_root().join("scripts/vm/boot.sh"));
    boot.arg(netns.dir()).arg(agent).arg(&tests);
    boot.args([
        "--ignored",
        "--nocapture",
        "--test-threads=1",
        "--color=never",
        filter,
    ]);
    let mut qemu = Process::spawn("QEMU", &mut boot);
    let start = Instant::now();
    while qemu.exit_status().is_none() && start.elapsed() < TIMEOUT {
        sleep(Duration::from_millis(200));
    }
    let status = qemu.exit_status();
    let console = qemu.output().replace('\r', "");
    drop(qemu);

    assert!(
        status.is_some(),
        "the guest still ran after {TIMEOUT:?}:\n{console}"
    );
    let passed = console.contains(&format!("test result: ok. {count} passed"));
    assert!(
        passed && !console.contains("Kernel panic"),
        "the guest did not pass {count} tests:\n{console}"
    );
    Ok(console)
}

/// Guards a test that needs the guest's kernel, or that unloads its modules.
#[track_caller]
pub fn assert_in_guest() {
    assert!(
        env::var_os("FAIRLEAD_IN_VM").is_some(),
        "this test runs only inside the virtual machine"
    );
}
