//! `make bench`, at a small scale. Each row checks its own verdicts; no timing is asserted.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use clap::Parser;
use fairlead_bench::Options;
use fairlead_testkit::{DNS_IP, IMDS_IP, MissingPrerequisite, require, tool};
use serde_json::Value;

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");

/// Runs the benchmarks, and returns what they printed or their error.
fn bench(out: &Path, flags: &str) -> Result<String, String> {
    let arguments = ["bench", FAIRLEAD, "--quick", "--out", out.to_str().unwrap()];
    let options = Options::try_parse_from(arguments.into_iter().chain(flags.split_whitespace()));
    let mut shown = Vec::new();
    fairlead_bench::run(&options.map_err(|error| error.to_string())?, &mut shown)
        .map_err(|error| format!("{error:#}"))?;
    Ok(String::from_utf8(shown).unwrap())
}

/// A shell script that stands in for a peer. Returns its path.
fn stand_in(dir: &Path, name: &str, script: &str) -> String {
    let temporary = dir.join("temporary");
    let path = dir.join(name);
    fs::write(&temporary, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&temporary, fs::Permissions::from_mode(0o755)).unwrap();
    // A file that this process had open for writing may be busy in another test's child.
    fairlead_testkit::run(std::process::Command::new("cp").arg(temporary).arg(&path));
    path.display().to_string()
}

fn results(out: &Path) -> (Value, String) {
    let read = |name| fs::read_to_string(out.join(name)).unwrap();
    (
        serde_json::from_str(&read("results.json")).unwrap(),
        read("results.svg"),
    )
}

#[test]
fn every_row_runs_and_reports_its_figures() {
    require!(tool("kube-apiserver"));
    let out = tempfile::tempdir().unwrap();
    let shown = ["", "--real-api-server"]
        .map(|flags| bench(out.path(), flags).unwrap())
        .concat();
    println!("{shown}");
    if let Some(skipped) = shown.lines().find_map(|line| line.strip_prefix("SKIPPED ")) {
        return MissingPrerequisite(skipped.into()).skip();
    }

    let (results, chart) = results(out.path());
    let measurements = results["measurements"].as_array().unwrap();
    let rows_on = |server: &str| {
        let on_it = measurements
            .iter()
            .filter(|measurement| measurement["server"] == server);
        on_it
            .map(|measurement| measurement["row"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        rows_on("generator"),
        "memory start flows recording latency churn iptables kernel events idle address growth tenants hns"
    );
    assert_eq!(rows_on("kube-apiserver"), "memory start api latency idle address");
    assert_eq!(rows_on("stand-in"), "cluster");
    assert_eq!(rows_on("none"), "commands snat dns");

    for measurement in measurements {
        assert!(
            measurement["conditions"]["loadAverage"].is_number(),
            "{measurement}"
        );
        let figures = measurement["figures"].as_array().unwrap();
        assert!(
            figures.iter().all(|figure| figure["value"].is_number()),
            "{measurement}"
        );
        let first_with_target = figures
            .iter()
            .find(|figure| figure.get("target").is_some())
            .unwrap();
        assert!(
            chart.contains(first_with_target["name"].as_str().unwrap()),
            "{measurement}"
        );
    }
}

#[test]
fn a_peer_that_enforces_nothing_or_exits_is_recorded_without_figures() {
    require!(tool("ipset"));
    let out = tempfile::tempdir().unwrap();
    bench(out.path(), "--rows flows").unwrap();
    let ours = results(out.path()).0["measurements"].clone();
    for (script, cause, detail) in [
        (
            "exec sleep 60",
            "verdicts not right within 1s",
            "198.19.255.2 → 198.18.0.251 5000/udp is allowed",
        ),
        (
            "echo no such flag; exit 3",
            "it exited with code 3",
            "no such flag",
        ),
    ] {
        let peer = stand_in(out.path(), "peer", script);
        bench(
            out.path(),
            &format!("--rows flows --peers kube-router={peer} --peers-only --peer-timeout 1"),
        )
        .unwrap();
        let (results, chart) = results(out.path());
        assert_eq!(results["measurements"], ours);
        let peers = results["peers"].as_array().unwrap();
        assert_eq!(peers.len(), 2, "one for each load, in place of the earlier ones");
        for peer in peers {
            let failure = peer["failure"].as_str().unwrap();
            assert!(
                failure.starts_with(cause) && failure.contains(detail),
                "{failure}"
            );
            assert_eq!(peer["figures"], serde_json::json!([]));
        }
        assert_eq!(chart.matches(cause).count(), 2, "{chart}");
    }
}

#[test]
fn a_peer_that_enforces_is_measured_beside_each_of_our_figures() {
    require!(tool("ipset").and(tool("kube-apiserver")));
    let out = tempfile::tempdir().unwrap();
    // fairlead itself stands in. The last argument is the kubeconfig, in the node's own directory.
    let script = format!(
        r#"for last; do :; done; directory=$(dirname "$last")
        exec {FAIRLEAD} agent --node n1 --kubeconfig "$last" --state-dir "$directory/state" --listen 127.0.0.1:9000 \
            --cni-bin-dir "$directory/cni/bin" --cni-conf-dir "$directory/cni/net.d" \
            --cni-socket "$directory/agent.sock" --wireserver off --dns-ip {DNS_IP} --imds-ip {IMDS_IP}"#
    );
    let peer = stand_in(out.path(), "peer", &script);
    for rows in [
        "--rows memory,flows",
        "--rows memory,api,latency,idle --real-api-server",
    ] {
        bench(out.path(), &format!("{rows} --peers kube-router={peer}")).unwrap();
    }

    let (results, chart) = results(out.path());
    let peers = results["peers"].as_array().unwrap();
    let rows: Vec<_> = peers.iter().map(|peer| peer["row"].as_str().unwrap()).collect();
    assert_eq!(
        rows.join(" "),
        "memory memory memory api flows flows latency latency idle"
    );
    for peer in peers {
        assert!(
            peer.get("failure").is_none() && peer["figures"][0]["value"].is_number(),
            "{peer}"
        );
        assert!(
            peer["row"] != "latency" || peer["figures"][0]["samples"] == 4,
            "{peer}"
        );
    }
    assert_eq!(chart.matches(">kube-router<").count(), peers.len(), "{chart}");
}

#[test]
fn bad_peers_are_refused_before_anything_runs() {
    let dir = tempfile::tempdir().unwrap();
    let out = dir.path().join("out");
    let here = dir.path().display();
    let built_with = |name, setting: &str| {
        stand_in(
            dir.path(),
            name,
            &format!("exit\nbuild\t-compiler=gc\nbuild\t{setting}"),
        )
    };
    let keyed = built_with("keyed", "-ldflags=\"-X example/npm.aiMetadata=key\"");
    let trimmed = built_with("trimmed", "-trimpath=true");
    let script = stand_in(dir.path(), "script", "exit");
    for (flags, cause) in [
        ("--peers kube-router".to_owned(), "NAME=PATH"),
        (
            format!("--peers calico={script}"),
            r#"no peer is called "calico"; there are kube-network-policies,"#,
        ),
        (format!("--peers kube-router={here}/absent"), "cannot find"),
        (format!("--peers kube-router={here}"), "is not an executable file"),
        (
            format!("--peers kube-router={script},kube-router={script}"),
            "kube-router is given twice",
        ),
        (
            format!("--peers kube-router={script} --rows snat,idle"),
            "peers take part only in the rows memory and",
        ),
        ("--peers-only".to_owned(), "--peers <NAME=PATH>"),
        (
            format!("--peers azure-npm={keyed}"),
            "linked with a telemetry key",
        ),
        (
            format!("--peers azure-npm={trimmed}"),
            "-trimpath hides its linker flags",
        ),
        (format!("--peers azure-npm={script}"), "no record of a Go build"),
    ] {
        let error = bench(&out, &flags).unwrap_err();
        assert!(error.contains(cause) && !out.exists(), "{flags}: {error}");
    }
}
