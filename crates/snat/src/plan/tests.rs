use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::rules::sample_rules;

const OURS: &str = "-j SWIFT-POSTROUTING";
const PLAIN: [&str; 2] = [
    OURS,
    r#"-m comment --comment "not -j SWIFT" -j SWIFT-POSTROUTING"#,
];
const CONDITIONAL_OR_GOTO: [&str; 2] = ["-g SWIFT-POSTROUTING", "-o eth0 -j SWIFT-POSTROUTING"];
const SWIFT: [&str; 4] = [
    "-j SWIFT",
    "-g SWIFT",
    "-p udp -j SWIFT",
    "-m comment --comment cni -j SWIFT",
];
const FOREIGN: [&str; 4] = [
    "-j MASQUERADE",
    "-j SWIFT-OTHER",
    r#"-m comment --comment "-j SWIFT-POSTROUTING" -j ACCEPT"#,
    "",
];

fn rules(specs: &[impl AsRef<str>]) -> Vec<Rule> {
    specs.iter().map(|spec| Rule::parse(spec.as_ref())).collect()
}

fn desired_specs() -> Vec<String> {
    sample_rules().iter().map(SnatRule::to_string).collect()
}

/// POSTROUTING after the steps, by iptables' rules; `None` where iptables would refuse them all.
fn execute(before: &[&str], steps: &[Step]) -> Option<Vec<String>> {
    let mut chain: Vec<String> = before.iter().map(|spec| spec.to_string()).collect();
    for step in steps {
        match step {
            Step::DeleteJump { spec } => drop(chain.remove(chain.iter().position(|rule| rule == spec)?)),
            Step::InsertJump { position, .. } if !(1..=chain.len() + 1).contains(position) => return None,
            Step::InsertJump { position, spec } => chain.insert(position - 1, spec.clone()),
            Step::AppendJump => chain.push(OURS.into()),
            Step::ResetChain | Step::AddRule(_) | Step::DeleteChain => panic!("{step} is not about jumps"),
        }
    }
    Some(chain)
}

fn is_listed_as_ours(spec: &str) -> bool {
    PLAIN.contains(&spec) || CONDITIONAL_OR_GOTO.contains(&spec)
}

fn others(chain: &[impl AsRef<str>]) -> Vec<&str> {
    chain
        .iter()
        .map(AsRef::as_ref)
        .filter(|spec| !is_listed_as_ours(spec))
        .collect()
}

fn any_postrouting() -> impl Strategy<Value = Vec<&'static str>> {
    prop::collection::vec(
        prop::sample::select([&PLAIN[..], &CONDITIONAL_OR_GOTO, &SWIFT, &FOREIGN].concat()),
        0..9,
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4096,
        rng_seed: RngSeed::Fixed(53),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn one_plain_jump_ends_up_ahead_of_swift_and_nothing_else_moves(before in any_postrouting()) {
        let steps = place_jump(&rules(&before));
        let after = execute(&before, &steps).unwrap();

        prop_assert_eq!(others(&after), others(&before));
        prop_assert_eq!(after.len(), others(&after).len() + 1);
        let jump = after.iter().position(|spec| PLAIN.contains(&spec.as_str())).unwrap();
        prop_assert!(!after[..jump].iter().any(|spec| SWIFT.contains(&spec.as_str())));
        prop_assert_eq!(place_jump(&rules(&after)), vec![]);
        prop_assert_eq!(steps.is_empty(), after == before);

        match before.iter().position(|spec| !FOREIGN.contains(spec)) {
            None => prop_assert_eq!(jump, before.len()),
            Some(first) if PLAIN.contains(&before[first]) => prop_assert_eq!(&after[..=jump], &before[..=first]),
            Some(first) if SWIFT.contains(&before[first]) => prop_assert_eq!(jump, first),
            Some(first) => prop_assert!(jump >= first),
        }
    }

    #[test]
    fn a_stale_plan_never_harms_the_rules_of_others(read in any_postrouting(), now in any_postrouting()) {
        if let Some(after) = execute(&now, &place_jump(&rules(&read))) {
            prop_assert_eq!(others(&after), others(&now));
        }
    }

    #[test]
    fn remove_jumps_deletes_all_of_ours_and_only_ours(before in any_postrouting()) {
        let after = execute(&before, &Plan::remove_jumps(&rules(&before)).0).unwrap();
        prop_assert_eq!(after, others(&before));
    }
}

#[test]
fn an_empty_table_gets_a_filled_chain_and_then_the_jump() {
    let plan = Plan::converge(
        &Observed {
            postrouting: vec![],
            chain: None,
        },
        &sample_rules(),
    );
    let rule = |destination: &str, protocol: &str, port: u16| {
        format!(
            "-A SWIFT-POSTROUTING -s 198.18.0.0/16 -d {destination}/32 -p {protocol} -m addrtype ! --dst-type \
             LOCAL -m {protocol} --dport {port} -j SNAT --to-source 198.51.100.4"
        )
    };
    let expected = [
        ":SWIFT-POSTROUTING - [0:0]".into(),
        rule("192.0.2.53", "udp", 53),
        rule("192.0.2.53", "tcp", 53),
        rule("192.0.2.80", "tcp", 80),
        "-A POSTROUTING -j SWIFT-POSTROUTING".into(),
    ];
    assert_eq!(plan.lines(), expected);
}

#[test]
fn the_chain_is_rewritten_unless_it_holds_exactly_the_desired_rules() {
    let [a, b, c] = <[String; 3]>::try_from(desired_specs()).unwrap();
    let later = "-p icmp -j SNAT --to-source 198.51.100.4".to_string();
    for (chain, rewritten) in [
        (vec![&c, &a, &b], false),
        (vec![&a, &b], true),
        (vec![&a, &b, &b], true),
        (vec![&a, &b, &c, &c], true),
        (vec![&a, &b, &c, &later], true),
    ] {
        let observed = Observed {
            postrouting: rules(&[OURS]),
            chain: Some(rules(&chain)),
        };
        assert_eq!(
            Plan::converge(&observed, &sample_rules()).0.len(),
            if rewritten { 4 } else { 0 },
            "{chain:?}"
        );
    }
}

#[test]
fn moving_the_jump_leaves_the_chain_alone() {
    let observed = Observed {
        postrouting: rules(&["-j SWIFT", OURS]),
        chain: Some(rules(&desired_specs())),
    };
    assert_eq!(
        Plan::converge(&observed, &sample_rules()).lines(),
        [
            "-D POSTROUTING -j SWIFT-POSTROUTING",
            "-I POSTROUTING 1 -j SWIFT-POSTROUTING"
        ]
    );
}

#[test]
fn a_jump_that_restore_cannot_delete_does_not_fail_the_transaction() {
    let postrouting = rules(&[
        "-j SWIFT",
        "-m comment --comment \"two\nlines\" -j SWIFT-POSTROUTING",
    ]);
    assert_eq!(
        place_jump(&postrouting),
        [Step::InsertJump {
            position: 1,
            spec: OURS.into()
        }]
    );
}
