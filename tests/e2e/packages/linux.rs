//! The Linux image.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{DNS_IP, IMDS_IP, Netns, repo_root, require, run, run_with_input};
use tempfile::TempDir;

use super::archive::{Image, VERSION, assert_refuses, build, linux_binary, script, small_program};
use super::names;

/// Rules like those that kube-proxy, Azure CNI and ip-masq-agent leave beside our jump.
const OTHERS: [&str; 4] = [
    "-m comment --comment \"kubernetes postrouting rules\" -m mark --mark 0x4000/0x4000 -j MARK --set-mark 0",
    "-m addrtype ! --dst-type LOCAL -m conntrack --ctstate NEW -j MASQUERADE --random-fully",
    "-p udp -m multiport --dports 53,5353 -j SNAT --to-source 198.51.100.9",
    "-p tcp -m statistic --mode random --probability 0.5 -j RETURN",
];

#[test]
fn the_image_is_small_documented_and_works() {
    let netns = require!(Netns::new("image"));
    let image = require!(build("linux", &linux_binary(), &netns.dir().join("image.tar")));
    let arch = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    assert_eq!(image.platform, format!("linux/{arch}"));
    assert_eq!(image.name, format!("localhost/fairlead:{VERSION}"));
    assert_eq!(image.entrypoint(), "/usr/bin/fairlead");
    assert!(
        image.compressed_size < 40_000_000,
        "{} bytes",
        image.compressed_size
    );
    assert!(!image.path("usr/bin/sh").exists());
    assert_eq!(
        run(image.command(&netns, image.entrypoint()).arg("-V")),
        format!("fairlead {VERSION}\n")
    );

    each_package_has_a_record_and_a_licence(&image);
    names::assert_fairlead_finds_an_api_server_by_name(&image, &netns);
    fs::copy(
        repo_root().join("examples/node-network-config.yaml"),
        image.path("nnc.yaml"),
    )
    .unwrap();
    for backend in ["nft", "legacy"] {
        let node = require!(Netns::new(backend));
        let iptables = require!(Iptables::new(&node, backend));
        snat_keeps_the_rules_of_others(&image, &node, &iptables, backend);
    }
}

fn each_package_has_a_record_and_a_licence(image: &Image) {
    let records = fs::read_dir(image.path("var/lib/dpkg/status.d")).unwrap();
    let names: Vec<_> = records
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    assert!(
        ["iptables", "libc6"]
            .iter()
            .all(|name| names.contains(&name.to_string())),
        "{names:?}"
    );
    for name in names {
        let record = fs::read_to_string(image.path(&format!("var/lib/dpkg/status.d/{name}"))).unwrap();
        assert!(record.starts_with(&format!("Package: {name}\n")) && record.contains("\nVersion: "));
        assert!(
            image.path(&format!("usr/share/doc/{name}/copyright")).is_file(),
            "no licence for {name}"
        );
    }
    for file in [
        "etc/os-release",
        "usr/share/common-licenses/GPL-2",
        "usr/share/doc/fairlead/LICENSE-MIT",
    ] {
        assert!(image.path(file).is_file(), "no {file}");
    }
}

fn snat_keeps_the_rules_of_others(image: &Image, node: &Netns, iptables: &Iptables, backend: &str) {
    iptables.add_kubelet_hint();
    iptables.commit("nat", &OTHERS.map(|rule| format!("-A POSTROUTING {rule}")));
    let before = iptables.rules("POSTROUTING");
    let snat = |verb| {
        let mut command = image.command(node, image.entrypoint());
        command.args(["snat", verb, "-f", "/nnc.yaml"]);
        run(command.args(["--dns-ip", &DNS_IP.to_string(), "--imds-ip", &IMDS_IP.to_string()]))
    };
    snat("apply");
    snat("plan");

    let mut after = iptables.rules("POSTROUTING");
    let listed = run(image
        .command(node, &format!("iptables-{backend}"))
        .args(["-t", "nat", "-S"]));
    assert!(after.iter().all(|rule| listed.contains(rule)), "{listed}");
    assert_eq!(iptables.rules("SWIFT-POSTROUTING").len(), 3);
    after.remove(
        after
            .iter()
            .position(|rule| rule == "-j SWIFT-POSTROUTING")
            .unwrap(),
    );
    assert_eq!(after, before);
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    for (os, compiler) in [("linux", "cc"), ("windows", "x86_64-w64-mingw32-gcc")] {
        let dir = TempDir::new().unwrap();
        let [program, copy, first, second] = ["a.exe", "b.exe", "1.tar", "2.tar"].map(|f| dir.path().join(f));
        require!(small_program(compiler, &program));
        run(require!(script("image.sh")).arg(os).arg(&program).arg(&first));

        run(Command::new("cp").arg(&program).arg(&copy));
        run(Command::new("touch").args(["-d", "2001-01-01"]).arg(&copy));
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).unwrap();
        let mut again = Command::new("sh");
        again
            .args(["-c", "umask 077; exec \"$@\"", "sh"])
            .arg(repo_root().join("scripts/image.sh"));
        run(again
            .env("TZ", "Asia/Tokyo")
            .current_dir(dir.path())
            .args([os, "b.exe", "2.tar"]));
        assert!(
            fs::read(first).unwrap() == fs::read(second).unwrap(),
            "two {os} images differ"
        );
    }
}

#[test]
fn bad_input_is_named_and_leaves_the_last_image() {
    let dir = TempDir::new().unwrap();
    let cc = |flags: &[&str]| {
        let mut command = Command::new("cc");
        run_with_input(
            command.current_dir(dir.path()).args(["-xc", "-"]).args(flags),
            "int main() {}",
        )
    };
    cc(&["-shared", "-o", "libextra.so"]);
    cc(&["-o", "needy", "-L.", "-Wl,--no-as-needed", "-lextra"]);
    fs::write(dir.path().join("image.tar"), "the last image").unwrap();

    let cases: [(&[&str], &str); 8] = [
        (&["plan9", "needy", "image.tar"], "usage:"),
        (&["linux", "absent", "image.tar"], "absent is not a file"),
        (&["linux", "image.tar", "image.tar"], "not a Linux program"),
        (&["linux", "needy", "image.tar"], "needs libextra.so"),
        (&["linux", "needy", "absent/image.tar"], "a directory that exists"),
        (
            &["linux", "needy", "image.tar", "fairlead:1"],
            "REGISTRY/NAME:TAG",
        ),
        (
            &["linux", "needy", "image.tar", "localhost/fairlead"],
            "REGISTRY/NAME:TAG",
        ),
        (
            &["linux", "needy", "image.tar", "team/fairlead:1"],
            "REGISTRY/NAME:TAG",
        ),
    ];
    for (arguments, cause) in cases {
        assert_refuses(
            require!(script("image.sh"))
                .current_dir(dir.path())
                .args(arguments),
            cause,
        );
    }
    assert_eq!(
        fs::read_to_string(dir.path().join("image.tar")).unwrap(),
        "the last image"
    );
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 3);
}
