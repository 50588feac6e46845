//! The Windows image: its layout only, since nothing here can unpack it as Windows would.

use std::process::Command;

use fairlead_testkit::{require, run, tool};
use tempfile::TempDir;

use super::archive::{VERSION, assert_refuses, build, linux_binary, script, windows_build};

const HIVES: [&str; 5] = ["DEFAULT", "SAM", "SECURITY", "SOFTWARE", "SYSTEM"];

#[test]
fn the_image_is_one_base_layer_with_the_program_and_no_dll() {
    let dir = TempDir::new().unwrap();
    let exe = require!(windows_build("fairlead.exe"));
    let image = require!(build("windows", &exe, &dir.path().join("image.tar")));
    assert_eq!(image.name, format!("localhost/fairlead:{VERSION}-windows"));
    assert_eq!(
        (image.platform.as_str(), image.entrypoint()),
        ("windows/amd64", "fairlead.exe")
    );
    assert!(image.config.get("os.version").is_none());

    // Windows wants each directory before what it holds.
    let before = [
        "",
        "LICENSE-APACHE",
        "LICENSE-MIT",
        "Windows/",
        "Windows/System32/",
        "Windows/System32/config/",
    ];
    let hives = HIVES.map(|hive| format!("Files/Windows/System32/config/{hive}"));
    let mut expected = before.map(|name| format!("Files/{name}")).to_vec();
    expected.extend(hives.iter().cloned().chain(["Files/fairlead.exe".to_owned()]));
    assert_eq!(image.layers, [expected]);

    // hivex checks the checksum and walks the cells.
    for hive in hives {
        let parsed = run(Command::new(require!(tool("hivexml"))).arg(image.path(&hive)));
        assert!(parsed.contains(r#"<node name="ROOT" root="1">"#), "{parsed}");
    }
}

#[test]
fn only_a_windows_program_is_taken() {
    let dir = TempDir::new().unwrap();
    for file in [require!(windows_build("computenetwork.dll")), linux_binary()] {
        let mut command = require!(script("image.sh"));
        assert_refuses(
            command.arg("windows").arg(file).arg(dir.path().join("x.tar")),
            "not a Windows program",
        );
    }
}
