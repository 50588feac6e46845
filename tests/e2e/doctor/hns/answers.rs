//! Different behaviour gives different answers.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use fairlead_testkit::hns::{Effect, EmptyUpdate, Fault, Feature, Filters, Quirk};
use fairlead_testkit::require;
use serde_json::json;

use super::*;

#[test]
fn the_report_describes_the_system_and_names_nothing_on_the_node() {
    let fixture = require!(Fixture::new());
    let mut registry = File::options()
        .append(true)
        .open(fixture.netns.dir().join("wine/system.reg"))
        .unwrap();
    let values = "\"HnsAclUpdateChange\"=dword:00000001\n\"Token\"=\"hunter2\"";
    writeln!(
        registry,
        "\n[System\\\\CurrentControlSet\\\\Services\\\\hns\\\\State] 1\n{values}"
    )
    .unwrap();
    let node = fixture.node(Behaviour::default());

    let run = node.run("");
    run.exits(0, "")
        .has(1, "agrees", "leaves [1000]")
        .has(1, "agrees", "at [65500, 65500] leaves [65500, 65500]")
        .has(3, "agrees", "OutBoundNAT, resent beside a Block: unchanged")
        .has(3, "noted", "no ACL is refused")
        .has(3, "noted", "leaves out OutBoundNAT keeps it")
        .has(4, "noted", "State is 3; Flags is 0")
        .has(4, "noted", "no ACL is respelled")
        .has(5, "agrees", "1000 ACLs: accepted")
        .has(5, "agrees", "4 x 4000 addresses: accepted")
        .has(5, "agrees", "4000 ports: accepted")
        .has(6, "agrees", "::/0: accepted")
        .has(6, "noted", "both families: refused")
        .has(7, "agrees", "SCTP with a port: accepted")
        .has(8, "noted", "priority 65535: refused")
        .has(11, "noted", "accepted and read back")
        .has(13, "agrees", "lists 1 of 2 endpoints")
        .has(13, "noted", "VirtualNetwork: refused");
    for number in 1..=13 {
        let expected = match number {
            4 | 13 => "yes",
            2 | 9 | 10 | 12 => "no",
            _ => "partly",
        };
        assert_eq!(run.question(number)["settled"], expected, "{number}");
        assert_eq!(
            run.question(number)["open"]["byHand"].is_string(),
            expected != "yes",
            "{number}"
        );
    }
    let report = &run.report;
    assert_eq!(report["fairlead"], env!("CARGO_PKG_VERSION"));
    assert!(
        report["windows"].as_str().unwrap().contains(", build "),
        "{report:#}"
    );
    assert_eq!(report["hns"], Value::Null);
    assert_eq!(
        report["registry"][r"SYSTEM\CurrentControlSet\Services\hns\State"],
        json!({"HnsAclUpdateChange": 1})
    );
    assert_eq!(
        report["scratch"],
        json!({"networkType": "Private", "ownNetwork": true, "leftoversRemoved": 0, "notRemoved": null})
    );
    assert_eq!(
        node.hns
            .calls_since(Mark::START, |_| true)
            .last()
            .unwrap()
            .open_handles,
        0
    );

    let dlls = fixture.netns.dir().join("dlls");
    let dir = |variable| std::env::var(variable).unwrap();
    fs::create_dir(&dlls).unwrap();
    symlink(
        Path::new(&dir("FAIRLEAD_WINDOWS_DIR")).join("computenetwork.dll"),
        dlls.join("vmcompute.dll"),
    )
    .unwrap();
    let mut command = node.fairlead();
    command.env(
        "WINEPATH",
        format!("{};{}", dir("FAIRLEAD_WINE_DLLS"), dlls.display()),
    );
    let text = Doctor::through(command, "--hns").text();
    for words in [
        "HNS       15.4",
        "HnsAclUpdateChange=1",
        "the type Private",
        "2 settled, 7 partly, 4 not; 0 contradictions.\n[exit 0]",
    ] {
        assert!(text.contains(words), "no {words:?} in\n{text}");
    }
    let pod = node.pod.endpoint();
    for secret in [
        &pod.id,
        &pod.name,
        &pod.namespace.unwrap(),
        WEB,
        REMOTE,
        AZURE_NETWORK,
        "hunter2",
    ] {
        assert!(
            !text.contains(secret) && !report.to_string().contains(secret),
            "{secret} is in\n{text}"
        );
    }
}

#[test]
fn what_the_agent_copes_with_is_reported_and_is_no_failure() {
    let fixture = require!(Fixture::new());
    let node = fixture.node(Behaviour {
        rejection_clears_acls: true,
        update_replaces_all_types: true,
        update_without_acl: EmptyUpdate::ClearsAcls,
        rejects: vec![
            Feature::Sctp,
            Feature::Ipv6,
            Feature::PortRanges,
            Feature::MoreAclsThan(40),
        ],
        replies: vec![
            Quirk::OtherCase,
            Quirk::DefaultsFilled,
            Quirk::Reordered,
            Quirk::FlagsByName,
            Quirk::NoState,
        ],
        filters: Filters::AllKeys,
        ..Behaviour::default()
    });
    node.remote.edit(|endpoint| endpoint.state = node::ATTACHED);
    let run = node.run("");
    run.exits(0, "")
        .has(1, "differs", "leaves []")
        .has(3, "noted", "no ACL leaves 0 of 2")
        .has(3, "noted", "leaves out OutBoundNAT removes it")
        .has(4, "agrees", "an ordinary policy: accepted")
        .has(4, "noted", "IPConfigurations")
        .has(4, "noted", "State is absent; Flags is \"None\"")
        .has(4, "noted", "ACLs are respelled")
        .has(5, "differs", "a port range: refused")
        .has(5, "agrees", "10 ACLs: accepted")
        .has(5, "differs", "50 ACLs: refused")
        .has(6, "differs", "::/0: refused")
        .has(6, "agrees", "0.0.0.0/0: accepted")
        .has(7, "differs", "SCTP: refused")
        .has(8, "agrees", "no RuleType is read back with {\"Switch\"}")
        .has(13, "differs", "remote are 1 of 2 read inside")
        .has(13, "noted", "both must match");
    assert!(
        !run.question(5).to_string().contains("1000 ACLs"),
        "it went on after a refusal"
    );

    let lenient = Behaviour {
        takes_any_acl: true,
        private_takes_no_policy: true,
        update_without_acl: EmptyUpdate::Ignored,
        ..Behaviour::default()
    };
    let node = fixture.node(lenient);
    node.remote.remove();
    let run = node.run("");
    run.exits(0, "")
        .has(1, "noted", "no rejection was seen")
        .has(3, "agrees", "has no OutBoundNAT")
        .has(3, "noted", "no ACL leaves 2 of 2")
        .has(6, "noted", "both families: accepted")
        .has(8, "noted", "priority 65535: accepted");
    assert_eq!(run.question(13)["settled"], "partly");
}

#[test]
fn what_enforcement_relies_on_is_exit_1_if_it_is_contradicted() {
    let fixture = require!(Fixture::new());
    let usual = || Behaviour {
        rejects: vec![Feature::MoreAclsThan(40)],
        ..Behaviour::default()
    };
    for (behaviour, number, words) in [
        (
            Behaviour {
                update_appends: true,
                ..usual()
            },
            1,
            "leaves [1000, 65500, 65500]",
        ),
        (
            Behaviour {
                update_repeats_other_types: true,
                ..usual()
            },
            3,
            "policies become",
        ),
        (
            Behaviour {
                replies: vec![Quirk::Netmasks],
                ..usual()
            },
            4,
            "203.0.113.0/255.255.255.0",
        ),
        (
            Behaviour {
                filters: Filters::BlindToState,
                ..usual()
            },
            13,
            "misses: 1",
        ),
    ] {
        let run = fixture.node(behaviour).run("");
        run.exits(1, "").has(number, "contradicts", words);
        assert_eq!(run.question(number)["verdict"], "contradicts");
    }
}

#[test]
fn an_endpoint_that_takes_no_acl_settles_nothing_and_contradicts_nothing() {
    let fixture = require!(Fixture::new());
    let run = fixture
        .node(Behaviour {
            unattached_takes_no_write: true,
            ..Behaviour::default()
        })
        .run("");
    run.exits(2, "is of no use").has(11, "noted", "0x803B0034");
    assert_eq!(
        (&run.report["contradictions"], &run.question(5)["settled"]),
        (&json!(0), &json!("no"))
    );
    assert_eq!(run.question(4)["settled"], "partly");
}

#[test]
fn a_slow_hns_is_spared_the_large_writes() {
    let fixture = require!(Fixture::new());
    let node = fixture.node(Behaviour::default());
    node.hns.set_faults([Fault::on_all(
        Verb::Modify,
        Effect::Delay(Duration::from_millis(260)),
    )]);
    Run::of(node.command("--hns-timeout 5s"))
        .exits(0, "")
        .has(5, "noted", "50 ACLs: not tried");
    assert_eq!(
        node.hns
            .calls_since(Mark::START, |finished| finished.call.input.len() > 10_000),
        []
    );
}
