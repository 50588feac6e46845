//! Nodes hold files like those in `testdata`, so never edit them to fit the code.

use fairlead_model::ObjectName;
use fairlead_model::address::parse_cidr;
use fairlead_model::plan::{PeerPort, PeerSet, Peers, Profile, Tier, TierKind};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_testkit::arbitrary::{address, plans};
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;

/// The binary of commit e00778a wrote this while it stood by for NPM, after a CNI ADD for the pod `b`.
const RELEASED: &str = include_str!("testdata/policy-v1-released.json");
/// This one is handwritten. It has unsynced sets, and none of the optional keys.
const MINIMAL: &str = include_str!("testdata/policy-v1.json");

fn state_of(file: &str) -> Value {
    let mut file: Value = serde_json::from_str(file).unwrap();
    assert_eq!(file["version"], VERSION);
    file["state"].take()
}

fn load(state: &Value) -> NodePlan {
    SavedPlan::deserialize(state)
        .unwrap()
        .into_plan(&Modes::default())
}

fn save(plan: NodePlan) -> Value {
    serde_json::to_value(SavedPlan::new(plan)).unwrap()
}

fn addresses(texts: &[&str]) -> BTreeSet<IpAddr> {
    texts.iter().copied().map(address).collect()
}

#[test]
fn a_file_of_the_released_version_loads_whole() {
    let plan = load(&state_of(RELEASED));
    assert_eq!(plan.modes.label, Some(Mode::Audit));
    assert!(plan.modes.stands_by());
    assert_eq!(plan.node_addresses, addresses(&["192.0.2.4", "2001:db8:f::4"]));
    assert!(!plan.endpoints[&Uid::new("c")].profile.is_isolated());
    let web = &plan.endpoints[&Uid::new("b")];
    assert_eq!(web.pod, ObjectName::new("shop", "web-1"));
    assert_eq!(web.addresses, addresses(&["198.18.1.7", "2001:db8:1::7"]));

    let named_port = plan
        .peer_sets
        .iter()
        .find(|(name, _)| name.port == PeerPort::Number(53));
    let expected = PeerSet {
        synced: true,
        members: addresses(&["198.18.2.7", "2001:db8:2::7"]),
    };
    assert_eq!(named_port.unwrap().1, &expected);

    let Profile { ingress, egress } = &*web.profile;
    for (filter, peer, protocol, port, is_allowed) in [
        (ingress, "203.0.113.9", Protocol::Tcp, 8080, true),
        (ingress, "203.0.113.9", Protocol::Tcp, 8081, false),
        (ingress, "203.0.113.9", Protocol::Sctp, 9000, true),
        (ingress, "203.0.113.9", Protocol::Udp, 9000, false),
        (ingress, "2001:db8:1::6", Protocol::Tcp, 8443, true),
        (ingress, "2001:db8:2::7", Protocol::Tcp, 8443, false),
        (egress, "203.0.113.127", Protocol::Tcp, 1, true),
        (egress, "203.0.113.128", Protocol::Tcp, 1, false),
        (egress, "2001:db8:e::9", Protocol::Udp, 53, true),
        (egress, "198.18.2.7", Protocol::Udp, 53, true),
        (egress, "198.18.2.8", Protocol::Udp, 53, false),
    ] {
        let decision = plan.evaluate(filter, address(peer), Some((protocol, port)));
        assert_eq!(!decision.is_denied(), is_allowed, "{peer} {port}/{protocol}");
    }
}

/// This also shows that the released version reads what we write for a plan that only accepts.
#[test]
fn a_loaded_plan_is_saved_exactly_as_the_released_version_saved_it() {
    for file in [RELEASED, MINIMAL] {
        let state = state_of(file);
        let mut loaded = SavedPlan::deserialize(&state).unwrap();
        let writer = loaded.writer.take();
        let bound = loaded.bound.take();
        let mut saved = SavedPlan::new(loaded.into_plan(&Modes::default()));
        saved.writer = writer;
        saved.bound = bound;
        assert_eq!(serde_json::to_value(saved).unwrap(), state);
    }
}

#[test]
fn a_reboot_ends_the_sandboxes_addresses_and_the_stand_by() {
    let state = state_of(RELEASED);
    let after = |boot_id: &str| {
        let mut saved = SavedPlan::deserialize(&state).unwrap();
        forget_earlier_boot(&mut saved, boot_id);
        saved.into_plan(&Modes::default())
    };
    assert_eq!(after(state["bound"]["bootId"].as_str().unwrap()), load(&state));

    let rebooted = after("another boot");
    assert!(!rebooted.modes.stands_by());
    assert_eq!(rebooted.modes.label, Some(Mode::Audit));
    let kept = addresses(&["198.18.1.6", "2001:db8:1::6"]);
    assert!(rebooted.owners().keys().eq(&kept));
    assert_eq!(rebooted.peer_sets.values().next().unwrap().members, kept);
}

#[test]
fn plans_with_every_action_and_mode_survive_a_round_trip() {
    let labels = Mode::ALL.map(Some).into_iter().chain([None]).cycle();
    for (mut plan, label) in plans::sample_plans(100).into_iter().zip(labels) {
        plan.revision = 0;
        plan.modes.label = label;
        assert_eq!(load(&save(plan.clone())), plan);
    }
}

/// The released version ignores keys that it does not know, and fails on any action but `allow`.
#[test]
fn guardrails_are_saved_where_the_released_version_does_not_look() {
    let mut plan = load(&state_of(RELEASED));
    let without_guardrails = save(plan.clone());
    let policy = Arc::new(ObjectName::cluster_scoped("guardrail"));
    let tier = |kind| {
        let names = Peers::Domains(["*.example.com".parse().unwrap()].into());
        let rules = [
            (Action::Accept, names),
            (Action::Pass, Peers::Any),
            (Action::Deny, Peers::Any),
        ];
        let rules = rules.into_iter().enumerate().map(|(rule, (action, peers))| Rule {
            action,
            peers,
            ports: Ports::Any,
            origin: Origin {
                policy: policy.clone(),
                rule,
            },
        });
        Tier {
            kind,
            policies: vec![policy.clone()],
            rules: rules.map(Arc::new).collect(),
        }
    };
    plan.resolvers = addresses(&["198.18.0.10", "2001:db8::a"]);
    for pod in plan.endpoints.values_mut() {
        let egress = &mut Arc::make_mut(&mut pod.profile).egress;
        if egress.tiers.is_empty() {
            egress.tiers.push(tier(TierKind::Baseline));
        }
        egress.tiers.insert(0, tier(TierKind::Admin));
    }
    let mut state = save(plan.clone());
    assert_eq!(load(&state), plan);

    state.as_object_mut().unwrap().remove("resolvers").unwrap();
    for group in state["groups"].as_array_mut().unwrap() {
        let filter = group["profile"]["egress"].as_object_mut().unwrap();
        filter.remove("otherTiers").unwrap();
    }
    assert_eq!(save(load(&state)), without_guardrails);
}

#[test]
fn a_file_with_an_invalid_port_or_action_is_refused() {
    let rule = "/groups/1/profile/ingress/tiers/0/rules/0";
    for (key, value) in [
        ("ports/only/TCP", ""),
        ("ports/only/TCP", "0"),
        ("ports/only/TCP", "90-80"),
        ("ports/only/TCP", "80,65536"),
        ("action", "log"),
    ] {
        let mut state = state_of(RELEASED);
        *state.pointer_mut(&format!("{rule}/{key}")).unwrap() = json!(value);
        assert!(SavedPlan::deserialize(&state).is_err(), "{key}: {value}");
    }
}

#[test]
fn a_new_restriction_or_mode_is_saved_at_once() {
    use Action::{Accept, Deny, Pass};
    use DefaultAction::NoOpinion;

    let plan_with = |actions: &[Action], otherwise| {
        let policy = Arc::new(ObjectName::new("shop", "web"));
        let rule = |action: &Action| Rule {
            action: *action,
            peers: Peers::Only {
                cidrs: parse_cidr("203.0.113.0/24").into_iter().collect(),
                sets: BTreeSet::new(),
            },
            ports: Ports::Any,
            origin: Origin {
                policy: policy.clone(),
                rule: 0,
            },
        };
        let tier = Tier {
            kind: TierKind::NetworkPolicy,
            policies: vec![policy.clone()],
            rules: actions.iter().map(rule).map(Arc::new).collect(),
        };
        let mut plan = load(&state_of(MINIMAL));
        for endpoint in plan.endpoints.values_mut() {
            endpoint.profile = Arc::new(Profile {
                ingress: Filter::default(),
                egress: Filter {
                    tiers: vec![tier.clone()],
                    otherwise,
                },
            });
        }
        plan
    };
    let open = plan_with(&[], NoOpinion);
    let isolated = plan_with(&[], DefaultAction::Deny);
    let denying = plan_with(&[Deny], NoOpinion);
    for (before, after, expected) in [
        (&open, &isolated, Urgency::Immediate),
        (&open, &denying, Urgency::Immediate),
        (&denying, &isolated, Urgency::Immediate),
        (&plan_with(&[Pass, Deny], NoOpinion), &denying, Urgency::Immediate),
        (&denying, &denying, Urgency::Debounced),
        (&isolated, &open, Urgency::Debounced),
        (
            &isolated,
            &plan_with(&[Accept], DefaultAction::Deny),
            Urgency::Debounced,
        ),
    ] {
        let update = PlanUpdate {
            modes: None,
            ..after.as_update()
        };
        assert_eq!(Urgency::of(&update, before), expected, "{before:?} to {after:?}");
    }
    assert_eq!(Urgency::of(&open.as_update(), &open), Urgency::Immediate);
}

#[test]
fn on_windows_a_stale_plan_is_used_only_to_enforce_or_under_the_off_flag() {
    for (flag, label, is_dropped) in [
        (Mode::Enforce, None, false),
        (Mode::Enforce, Some(Mode::Off), true),
        (Mode::Enforce, Some(Mode::Audit), true),
        (Mode::Audit, None, true),
        (Mode::Audit, Some(Mode::Enforce), false),
        (Mode::Off, None, false),
    ] {
        let modes = Modes {
            flag,
            label,
            ..Modes::default()
        };
        assert_eq!(may_remove_rules(&modes, true), is_dropped, "{modes:?}");
        assert!(!may_remove_rules(&modes, false));
    }
}

#[test]
fn a_pod_keeps_its_dns_cache_and_ipv6_excepts_take_a_range_each() {
    let mut cidrs = fairlead_model::address::AddressSet::from_iter(parse_cidr("2001:db8::/32"));
    for number in 0..1000 {
        cidrs.remove(parse_cidr(&format!("2001:db8:{number:x}::1/128")).unwrap());
    }
    let mut plan = load(&state_of(RELEASED));
    let web = plan.endpoints.get_mut(&Uid::new("b")).unwrap();
    assert_eq!(web.node_local_dns, Default::default());
    web.node_local_dns.ports = Ports::one(Protocol::Udp, 53..=53);
    let accept = Origin {
        policy: Arc::new(ObjectName::cluster_scoped("dns")),
        rule: 2,
    };
    web.node_local_dns.admin_accepts.insert(Protocol::Udp, accept);
    let rule = Arc::make_mut(&mut Arc::make_mut(&mut web.profile).egress.tiers[0].rules[0]);
    rule.peers = Peers::Only {
        cidrs,
        sets: BTreeSet::new(),
    };
    let saved = save(plan.clone());
    assert_eq!(load(&saved), plan);
    let bytes = saved.to_string().len();
    assert!(bytes < 60_000, "{bytes} bytes");
}
