//! What each command says.

use std::process::{Command, Stdio};

use insta::assert_snapshot;
use serde_json::json;

use super::{FAIRLEAD, Outcome, fixture, run, run_on, transcript};

fn changed_shop() -> String {
    let policies = fixture("shop/policies.yaml")
        .replace("except: [198.18.0.0/15]", "except: [198.18.0.0/15, 192.0.2.0/24]");
    format!(
        "{}---\n{}",
        fixture("shop/app.yaml"),
        policies.replacen("{port: 5432}", "{port: 5432}, {port: 22}", 1)
    )
}

#[test]
fn explain() {
    assert_snapshot!(transcript(
        &[
            "explain -f shop --from shop/deploy/web --to shop/sts/db --port 5432",
            "explain -f shop -n shop --from web --to db-0 --port 5433/tcp",
            "explain -f shop --from shop/cj/backup --to shop/db --port 5432",
            "explain -f shop --from 203.0.113.9 --to shop/svc/web",
            "explain -f shop --from 198.18.7.7 --to 198.19.0.80 --port 443",
            "explain -f shop --from shop/db-0 --to shop/web-6d4f-x2k --port https",
            "explain -f shop --from 198.18.0.5 --to 192.0.2.4 --port 53/udp",
            "explain -f shop --from 198.18.0.5 --to 192.0.2.4 --port 53/udp --allow-to-node 53/udp",
            "explain -f shop --from shop/deploy/wbe --to shop/db --port 80",
            "explain -f shop --from shop/db --to shop/svc/web --port 8443",
            "explain -f shop --from shop/db --to 192.0.2.0/24 --port 80",
            "explain -f shop --from 2001:db8::1 --to shop/web --port 80",
        ],
        "",
    ));
}

#[test]
fn explain_gives_its_reasons_as_json() {
    let answer = run("explain -f shop --from shop/deploy/web --to shop/db-0 --port 7000 -o json").json();
    assert_eq!(
        (
            &answer["allowed"],
            &answer["egress"]["allowed"],
            &answer["ingress"]["allowed"]
        ),
        (&json!(false), &json!(true), &json!(false))
    );
    let rule = json!({"policy": "shop/deny-all", "rule": "spec.egress[1]", "file": "shop/policies.yaml", "line": 10});
    assert_eq!(answer["egress"]["allowedBy"], json!([rule]));
    assert_eq!(
        answer["ingress"]["nearestMiss"]["message"],
        "right peer, but only TCP 5432"
    );
}

#[test]
fn matrix() {
    assert_snapshot!(transcript(
        &[
            "matrix -f shop",
            "matrix -f shop -o mermaid",
            "matrix -f shop -n other"
        ],
        ""
    ));
    let matrix = run("matrix -f shop -o json").json();
    let web = json!({"workload": "shop/web", "kind": "Deployment"});
    let db = json!({"workload": "shop/db", "kind": "StatefulSet"});
    let connections = matrix["connections"].as_array().unwrap();
    assert!(connections.contains(&json!({"from": web, "to": db, "ports": {"TCP": ["5432"]}})));
    assert!(
        connections
            .contains(&json!({"from": db, "to": {"cidrs": ["203.0.113.53/32"]}, "ports": {"UDP": ["53"]}}))
    );
    assert_eq!(
        matrix["replicas"],
        json!([{"from": db, "to": db, "ports": {"TCP": ["7000-7010"]}}])
    );
    let open = run("matrix -f shop/app.yaml -o json").json();
    assert_eq!(
        open["connections"][0]["ports"],
        json!({"TCP": ["1-65535"], "UDP": ["1-65535"], "SCTP": ["1-65535"]})
    );
}

#[test]
fn diff() {
    let commands = [
        "diff shop -",
        "diff shop - -o markdown --fail-on none",
        "diff shop shop",
        "diff shop shop/policies.yaml",
    ];
    assert_snapshot!(transcript(&commands, &changed_shop()));
    // Taking the policies away only opens.
    for (flags, code) in [
        ("shop shop/app.yaml --fail-on opened", 1),
        ("shop/app.yaml shop --fail-on opened", 0),
        ("shop/app.yaml shop --fail-on closed", 1),
    ] {
        assert_eq!(run(&format!("diff {flags}")).code, code, "{flags}");
    }
    let closed = run_on("diff shop - -o json", changed_shop()).json()["closed"].take();
    assert_eq!(
        closed,
        json!([{"from": {"cidrs": ["192.0.2.0/24"]}, "to": {"workload": "shop/web", "kind": "Deployment"}, "ports": {"TCP": ["8443"]}}])
    );
}

#[test]
fn check() {
    assert_snapshot!(transcript(
        &[
            "check -f mistakes.yaml",
            "check -f shop --strict",
            "check -f absent.yaml"
        ],
        ""
    ));
    let only_warnings = fixture("mistakes.yaml")
        .replace("Old_Name", "old")
        .replace("endPort: 85", "endPort: 95");
    assert_eq!(
        (
            run_on("check -f -", &only_warnings).code,
            run_on("check -f - --strict", &only_warnings).code
        ),
        (0, 1)
    );
}

#[test]
fn check_is_quiet_once_a_mistake_is_fixed() {
    let codes = |flags: &str, input: &str| {
        let findings = run_on(&format!("check -f - -o json{flags}"), input).json()["findings"].take();
        findings
            .as_array()
            .unwrap()
            .iter()
            .map(|found| found["code"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let mistakes = fixture("mistakes.yaml");
    let konnectivity = "- from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: konnectivity-agent}}}]\n      ports: [{port: 9443}]";
    for (code, flags, from, to) in [
        ("no-dns", " --allow-to-node 53/udp", "", ""),
        (
            "no-dns",
            "",
            "Egress]\n",
            "Egress]\n  egress: [{ports: [{port: 53, protocol: UDP}]}]\n",
        ),
        (
            "webhook-cut-off",
            "",
            "- form: [{podSelector: {}}]\n      ports: [{port: 8080}]",
            konnectivity,
        ),
        ("ignored-by-npm", "", ", except: [192.0.2.128/25]", ""),
        ("acl-churn", "", "os: windows", "os: linux"),
    ] {
        assert!(
            codes("", &mistakes).contains(&code.into())
                && !codes(flags, &mistakes.replace(from, to)).contains(&code.into()),
            "{code}"
        );
    }
    assert!(codes(" --windows", &fixture("shop/policies.yaml")).contains(&"ignored-by-npm".into()));
}

#[test]
fn names_stay_plain_text() {
    let name = "a\"]|<b>`@x\u{1b}[31m\n\u{202e}%%";
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "shop", "labels": {"app": "db"}}});
    let input = format!("{}---\n{pod}", changed_shop());
    for (command, forbidden) in [
        ("matrix -f -", ""),
        ("compile -f - --target nftables", ""),
        ("matrix -f - -o mermaid", "<`@%"),
        ("diff shop - -o markdown", "\"<`@[]"),
    ] {
        let out = run_on(command, input.replace("  nodeName: n1\n", "")).out;
        let lines: Vec<_> = out.lines().filter(|line| line.contains("31m")).collect();
        assert!(
            !lines.is_empty() && !out.contains(['\u{1b}', '\u{202e}']),
            "{command}: {out}"
        );
        assert!(
            lines.iter().all(|line| !line.contains(|c| forbidden.contains(c))),
            "{command}: {out}"
        );
    }
}

fn in_terminal(command: &str) -> String {
    let mut script = Command::new("script");
    script
        .args(["--quiet", "--command", command])
        .env("FAIRLEAD", FAIRLEAD)
        .env("TERM", "xterm");
    script.env_remove("NO_COLOR").env_remove("CI");
    Outcome::of(script, "/dev/null", b"").out
}

#[test]
fn colour_is_for_terminals_and_yields_to_no_color() {
    fairlead_testkit::require!(fairlead_testkit::tool("script"));
    assert!(in_terminal(r#""$FAIRLEAD" check -f mistakes.yaml"#).contains('\u{1b}'));
    let plain = in_terminal(r#"NO_COLOR=1 "$FAIRLEAD" check -f mistakes.yaml"#);
    assert!(plain.contains("error[") && !plain.contains('\u{1b}'));
    assert!(!run("check -f mistakes.yaml").out.contains('\u{1b}'));
}

#[test]
fn a_slow_read_shows_progress_on_a_terminal_only() {
    fairlead_testkit::require!(fairlead_testkit::tool("script"));
    let slow = r#"(sleep 4; cat mistakes.yaml) | "$FAIRLEAD" check -f -"#;
    assert!(in_terminal(slow).contains("Reading the manifests"));
    let piped = in_terminal(&format!("{slow} 2>&1 | cat"));
    assert!(piped.contains("error[") && !piped.contains("Reading the manifests"));
}

#[test]
fn a_closed_pipe_is_no_error() {
    for arguments in [
        "completions bash",
        "matrix -f examples",
        "matrix -f examples -o json",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(FAIRLEAD);
        command
            .args(arguments.split(' '))
            .current_dir(fairlead_testkit::repo_root())
            .stdout(writer)
            .stderr(Stdio::piped());
        let output = command.output().unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
            (Some(0), ""),
            "{arguments}"
        );
    }
}

#[test]
fn every_command_has_an_example_and_a_completion() {
    let help = run("--help").out;
    let completions = run("completions zsh").out;
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter_map(|line| line.split_whitespace().next())
        .filter(|name| *name != "help")
        .collect();
    assert!(commands.len() >= 8);
    for command in commands {
        let help = run(&format!("{command} --help")).out;
        assert!(
            help.split_once("\nExample")
                .is_some_and(|(_, example)| example.contains(&format!("fairlead {command}"))),
            "{help}"
        );
        assert!(completions.contains(&format!("({command})")), "{command}");
    }
}
