//! The plugin's files, in AKS's directories and with no flag.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use fairlead_testkit::hns::presets;
use fairlead_testkit::{TIMEOUT, run, wait_for, wait_until};
use serde_json::json;

use super::runtime::*;
use crate::windows::fixture::Fixture;
use crate::windows::objects::*;

const INSTALLED: &str = "fairlead_cni_installed";

/// Returns the file as PowerShell writes it, with a byte order mark and CRLF.
fn azure_conflist(mode: &str) -> String {
    let plugin = json!({"type": "azure-vnet", "mode": mode, "ipam": {"type": "azure-vnet-ipam"}});
    let conflist = json!({"cniVersion": "0.3.0", "name": "azure", "adapterName": "", "plugins": [plugin]});
    format!("\u{feff}{conflist:#}\n").replace('\n', "\r\n")
}

fn names_in(fixture: &Fixture, dir: &str) -> Vec<String> {
    let entries = fs::read_dir(cni_path(fixture, dir)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

pub fn it_is_installed_by_default_even_over_a_running_plugin(fixture: &mut Fixture) {
    for dir in ["bin", "netconf"] {
        fs::create_dir_all(cni_path(fixture, dir)).unwrap();
    }
    fs::write(cni_path(fixture, "bin/azure-vnet.exe"), "").unwrap();
    fs::write(cni_path(fixture, REAL_CONFLIST), azure_conflist("bridge")).unwrap();
    let plugin = cni_path(fixture, PLUGIN);
    fs::copy(fixture.wine().exe(), &plugin).unwrap();
    write!(
        fs::File::options().append(true).open(&plugin).unwrap(),
        "an older version"
    )
    .unwrap();
    // It runs until its input ends.
    let mut older = fixture.wine().program(&plugin);
    let older = older
        .env("CNI_COMMAND", "VERSION")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let older = older.spawn().unwrap();
    wait_until("the older plugin to run", TIMEOUT, || {
        fs::read_to_string(format!("/proc/{}/maps", older.id()))
            .unwrap()
            .contains(PLUGIN)
    });

    fixture.start();
    fixture.wait_for_metric(INSTALLED, 1);
    run(Command::new("cmp").arg(fixture.wine().exe()).arg(&plugin));
    assert_eq!(
        names_in(fixture, "bin"),
        [".fairlead.exe.000001", "azure-vnet.exe", "fairlead.exe"]
    );
    assert!(finish(older).success);
    let ours = our_conflist(fixture).unwrap();
    assert_eq!(
        [&ours["plugins"][0]["type"], &ours["plugins"][1]["type"]],
        ["azure-vnet", "fairlead"]
    );
    assert_eq!(
        fs::read_to_string(cni_path(fixture, REAL_CONFLIST)).unwrap(),
        azure_conflist("bridge")
    );

    // Windows PowerShell's `>` writes UTF-16.
    let utf16: Vec<_> = azure_conflist("tunnel")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    fs::write(cni_path(fixture, REAL_CONFLIST), utf16).unwrap();
    wait_until("our conflist to follow", TIMEOUT, || {
        our_conflist(fixture).is_some_and(|ours| ours["plugins"][0]["mode"] == "tunnel")
    });
}

pub fn only_an_administrator_can_call_the_agent(fixture: &Fixture) {
    const ACCESS_DENIED: u32 = 5;
    let program = fixture.netns().dir().join("open_pipe.exe");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/windows/cni/open_pipe.c");
    run(Command::new(super::COMPILER).arg(source).arg("-o").arg(&program));
    let socket = fixture
        .wine()
        .drive_c()
        .join("ProgramData/fairlead/run/agent.sock");
    let pipe = wait_for("the pipe's name", TIMEOUT, || fs::read_to_string(&socket).ok());
    assert_eq!(
        run(fixture.wine().program(&program).arg(pipe)),
        format!("0 {ACCESS_DENIED}")
    );
}

pub fn it_is_turned_off_and_then_uninstalled(fixture: &mut Fixture) {
    let web = Sandbox::new(fixture, "last", "web", "198.18.1.30");
    web.start(fixture);
    let gone = Sandbox::new(fixture, "gone", "web", "198.18.1.31");
    gone.start(fixture);
    fixture.spec = fixture.spec.clone().switch("--install-cni=false");
    fixture.start();
    wait_until("our conflist to go", TIMEOUT, || our_conflist(fixture).is_none());
    assert!(cni_path(fixture, PLUGIN).exists());

    // No DEL reaches the agent now, and the address's next pod must still get its own rules.
    gone.nic.remove();
    fixture.apply([allow("db-5432", "db", cidr("192.0.2.0/24"), 5432)]);
    let next = fixture.run_pod("db", &["198.18.1.31"]);
    next.wait_for(&["allow in 192.0.2.1 5432/tcp", "block in 192.0.2.1 80/tcp"]);

    // A killed agent's lock can outlast its process by a moment.
    fixture.stop();
    let uninstall = |flags: &[&str]| {
        let mut command = fixture.fairlead();
        command
            .args(["uninstall", "--state-dir"])
            .arg(fixture.spec.state_dir());
        let output = command.args(flags).output().unwrap();
        output
            .status
            .success()
            .then(|| String::from_utf8(output.stdout).unwrap())
    };
    web.nic.assert(&HTTP_ONLY);
    let said = wait_for("the uninstall", TIMEOUT, || uninstall(&[]));
    assert!(said.contains("--remove-plugin"), "{said}");
    assert_eq!(web.nic.policies(), presets::aks());
    uninstall(&["--remove-plugin"]).unwrap();
    assert_eq!(names_in(fixture, "bin"), ["azure-vnet.exe"]);
    assert_eq!(names_in(fixture, "netconf"), ["10-azure.conflist"]);
    assert!(!fixture.wine().drive_c().join("ProgramData/fairlead/run").exists());
}
