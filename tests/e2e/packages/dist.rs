//! `cargo install`, and the steps of `make dist` that follow the compiler's.

use std::fs;
use std::process::Command;

use fairlead_testkit::{repo_root, require, run, tool};
use serde_json::Value;
use tempfile::TempDir;

use super::archive::{Image, VERSION, assert_refuses, script, small_program};

const REPOSITORY: &str = "registry.example/team/fairlead";

/// Given a repository and no name, `cargo install` refuses to choose between two packages with programs.
#[test]
fn cargo_install_has_one_program_to_choose() {
    let mut cargo = Command::new(env!("CARGO"));
    let metadata = run(cargo
        .current_dir(repo_root())
        .args(["metadata", "--no-deps", "--format-version=1"]));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let targets = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|p| p["targets"].as_array().unwrap());
    let programs: Vec<_> = targets
        .filter(|target| target["kind"][0] == "bin")
        .map(|bin| &bin["name"])
        .collect();
    assert_eq!(programs, ["fairlead"], "make any other program an example");
}

#[test]
fn a_release_has_named_images_notices_and_checksums() {
    let dist = TempDir::new().unwrap();
    let arch = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let binary = format!("fairlead-linux-{arch}");
    let linux_image = format!("fairlead-image-linux-{arch}.tar");
    require!(small_program("cc", &dist.path().join(&binary)));
    require!(small_program(
        "x86_64-w64-mingw32-gcc",
        &dist.path().join("fairlead.exe")
    ));
    let mut command = require!(script("dist.sh"));
    command
        .env("FAIRLEAD_IMAGE", REPOSITORY)
        .env("CARGO_NET_OFFLINE", "true");
    run(command
        .arg(dist.path())
        .args(["notices", "images", "checksums", "checksums"]));

    let notices = fs::read_to_string(dist.path().join("THIRD-PARTY-NOTICES.txt")).unwrap();
    for linked in [
        "\ntokio v",
        "\nkube v",
        "\nwindows-sys v",
        "Tokio Contributors",
        "LESSER GENERAL PUBLIC",
    ] {
        assert!(notices.contains(linked), "no {linked:?} in the notices");
    }
    assert!(!notices.contains("\nproptest v"));

    let images = [
        (linux_image.as_str(), "", "usr/share/doc/fairlead"),
        ("fairlead-image-windows-amd64.tar", "-windows", "Files"),
    ];
    for (archive, suffix, documents) in images {
        let image = Image::open(&dist.path().join(archive));
        assert_eq!(image.name, format!("{REPOSITORY}:{VERSION}{suffix}"));
        assert!(
            fs::read_to_string(image.path(documents).join("THIRD-PARTY-NOTICES.txt")).unwrap() == notices
        );
    }

    let checked = run(Command::new("sha256sum")
        .current_dir(dist.path())
        .args(["--check", "SHA256SUMS"]));
    assert_eq!(
        checked.lines().count(),
        fs::read_dir(dist.path()).unwrap().count() - 1,
        "{checked}"
    );
}

#[test]
fn the_packaged_chart_installs_the_released_images() {
    let dist = TempDir::new().unwrap();
    let helm = require!(tool("helm"));
    run(require!(script("dist.sh"))
        .env("FAIRLEAD_IMAGE", REPOSITORY)
        .arg(dist.path())
        .arg("chart"));
    let chart = dist.path().join(format!("fairlead-{VERSION}.tgz"));
    let rendered = run(Command::new(helm).arg("template").arg(chart));
    let mut images: Vec<_> = rendered
        .lines()
        .filter_map(|line| line.trim().strip_prefix("image: "))
        .collect();
    images.sort_unstable();
    images.dedup();
    let images: Vec<_> = images.iter().map(|image| image.trim_matches('"')).collect();
    assert_eq!(
        images,
        [
            format!("{REPOSITORY}:{VERSION}"),
            format!("{REPOSITORY}:{VERSION}-windows")
        ]
    );
}

#[test]
fn a_bad_argument_stops_dist_before_any_step() {
    let dist = TempDir::new().unwrap();
    for (repository, step, cause) in [
        (REPOSITORY, "sign", "no step is called 'sign'"),
        ("registry.example/Team/fairlead", "images", "in lower case"),
        ("registry.example/fairlead:1", "images", "with no tag"),
    ] {
        let mut command = require!(script("dist.sh"));
        assert_refuses(
            command
                .env("FAIRLEAD_IMAGE", repository)
                .arg(dist.path())
                .args(["notices", step]),
            cause,
        );
    }
    assert_eq!(fs::read_dir(dist.path()).unwrap().count(), 0);
}
