use super::super::run_on;
use super::{EVERYWHERE, example, guardrail, policy};

const DNS: &str = "{action: Accept, to: [{pods: {podSelector: {matchLabels: {k8s-app: kube-dns}}}}]}";
const WITH_PODS: &str = " -f tenants.yaml";

/// Returns the objects and messages of the findings that have `code`.
fn findings(objects: &str, arguments: &str, code: &str) -> Vec<String> {
    let report = run_on(&format!("check -o json -f -{arguments}"), objects).json();
    assert_eq!(report["errors"], 0, "{report}");
    let all = report["findings"].as_array().unwrap().iter();
    all.filter(|finding| finding["code"] == code)
        .map(|finding| {
            format!(
                "{}: {}",
                finding["object"].as_str().unwrap(),
                finding["message"].as_str().unwrap()
            )
        })
        .collect()
}

/// Each case has the words of its one finding, or none.
#[track_caller]
fn assert_findings<const N: usize>(code: &str, arguments: &str, cases: [(String, Option<&str>); N]) {
    for (objects, expected) in cases {
        let found = findings(&objects, arguments, code);
        let is_expected = match (&found[..], expected) {
            ([only], Some(words)) => only.contains(words),
            (found, expected) => found.is_empty() && expected.is_none(),
        };
        assert!(
            is_expected,
            "expected {expected:?}, found {found:?} in\n{objects}"
        );
    }
}

fn to(action: &str, peer: &str) -> String {
    format!("{{action: {action}, to: [{peer}]}}")
}

fn on_port(action: &str, peer: &str, port: u16) -> String {
    format!(
        "{{action: {action}, to: [{peer}], protocols: [{{tcp: {{destinationPort: {{number: {port}}}}}}}]}}"
    )
}

fn egress(name: &str, order: &str, rules: &[&str]) -> String {
    guardrail(name, order, &format!("egress: [{}]", rules.join(", ")))
}

fn network(cidr: &str) -> String {
    format!("{{networks: [{cidr}]}}")
}

fn labelled(labels: &str) -> String {
    format!("{{namespaces: {{matchLabels: {{{labels}}}}}}}")
}

#[test]
fn a_tie_matters_only_where_the_policies_disagree() {
    let net = network("192.0.2.0/24");
    let [accept, deny] = ["Accept", "Deny"].map(|action| to(action, &net));
    let pair =
        |order, first: &[&str], second: &[&str]| egress("a", "Admin 5", first) + &egress("b", order, second);
    let of_team = |name, team, rule: &str| {
        guardrail(
            name,
            "Admin 5",
            &format!("subject: {}, egress: [{rule}]", labelled(team)),
        )
    };
    assert_findings(
        "tied-priority",
        "",
        [
            (
                pair("Admin 5", &[&accept], &[&deny]),
                Some("ClusterNetworkPolicy b: a spec.egress[0] (Accept)"),
            ),
            (pair("Admin 5", &[&deny], &[&deny]), None),
            (pair("Admin 6", &[&accept], &[&deny]), None),
            (pair("Baseline 5", &[&accept], &[&deny]), None),
            (
                pair(
                    "Admin 5",
                    &[&on_port("Accept", &net, 80)],
                    &[&on_port("Deny", &net, 81)],
                ),
                None,
            ),
            (
                pair(
                    "Admin 5",
                    &[&accept, &to("Deny", EVERYWHERE)],
                    &[&accept, &to("Deny", EVERYWHERE)],
                ),
                None,
            ),
            (
                egress("z", "Admin 1", &[&deny]) + &pair("Admin 5", &[&accept], &[&deny]),
                None,
            ),
            (
                of_team("a", "team: x", &accept) + &of_team("b", "team: z", &deny),
                None,
            ),
            (
                of_team("a", "team: x", &accept) + &of_team("b", "stage: z", &deny),
                Some("same priority"),
            ),
        ],
    );
}

#[test]
fn a_rule_never_matches_only_if_no_connection_could_reach_it() {
    let [low, high, both] =
        ["192.0.2.0/25", "192.0.2.128/25", "192.0.2.0/24"].map(|cidr| to("Deny", &network(cidr)));
    let names = |pattern: &str| to("Accept", &format!("{{domainNames: [\"{pattern}\"]}}"));
    let one = |rules: &[&str]| egress("a", "Admin 5", rules);
    let contradiction =
        "{namespaces: {matchLabels: {a: b}, matchExpressions: [{key: a, operator: DoesNotExist}]}}";
    let by_name =
        |peer: &str| format!("{{action: Deny, to: [{peer}], protocols: [{{destinationNamedPort: web}}]}}");
    let baseline = egress("b", "Baseline 1", &[&low]);
    assert_findings(
        "never-matches",
        "",
        [
            (
                one(&[&low, &high, &both]),
                Some("meets a spec.egress[0] (Deny), a spec.egress[1] (Deny)"),
            ),
            (one(&[&low, &both]), None),
            (one(&[&on_port("Deny", EVERYWHERE, 80), &both]), None),
            (
                one(&[&to("Deny", "{namespaces: {}}"), &to("Accept", &labelled("a: b"))]),
                Some("never matches"),
            ),
            (
                one(&[
                    &to("Deny", "{namespaces: {}}"),
                    &to("Accept", "{nodes: {}}"),
                    &both,
                ]),
                None,
            ),
            (
                one(&[&to("Deny", EVERYWHERE), &names("a.example.com")]),
                Some("never matches"),
            ),
            (
                one(&[&names("*.example.com"), &names("*.a.example.com")]),
                Some("never matches"),
            ),
            (
                one(&[
                    &names("*.a.example.com"),
                    &names("*.example.com"),
                    &names("example.com"),
                ]),
                None,
            ),
            (one(&[&both]) + &baseline, Some("ClusterNetworkPolicy b")),
            (
                one(&[&to("Pass", &network("192.0.2.7/32")), &both]) + &baseline,
                None,
            ),
            (
                one(&[&to("Deny", contradiction)]),
                Some("peer's selector contradicts"),
            ),
            (
                guardrail(
                    "a",
                    "Admin 5",
                    &format!("subject: {contradiction}, egress: [{low}, {high}]"),
                ),
                Some("subject contradicts"),
            ),
            (one(&[&by_name(EVERYWHERE)]), Some("only pods have named ports")),
            (one(&[&by_name("{namespaces: {}}")]), None),
        ],
    );
}

#[test]
fn an_allow_is_overridden_only_if_nothing_is_left_of_a_peer_or_a_port() {
    let out = |rules: &str| policy("out", "Egress", rules);
    let metadata = example("no-cloud-metadata");
    let tenants = example("tenant-isolation");
    let block = |cidr: &str| format!("{{ipBlock: {{cidr: {cidr}}}}}");
    let bank = "{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: bank}}}";
    let no_ssh = |order| egress("no-ssh", order, &[&on_port("Deny", EVERYWHERE, 22)]);
    let ssh = out("{ports: [{port: 22}, {port: 443}]}");
    assert_findings(
        "overridden",
        WITH_PODS,
        [
            (out("{}") + &metadata, None),
            (
                out(&format!("{{to: [{}]}}", block("0.0.0.0/0"))) + &metadata,
                None,
            ),
            (
                out(&format!("{{to: [{}]}}", block("169.254.169.254/32"))) + &metadata,
                Some(
                    "NetworkPolicy shop/out: the rule allows nothing, as the Admin tier overrides it with no-cloud-metadata",
                ),
            ),
            (out("{to: [{namespaceSelector: {}}]}") + &tenants, None),
            (
                out(&format!("{{to: [{bank}, {{podSelector: {{}}}}]}}")) + &tenants,
                Some("does not allow any pod in bank"),
            ),
            (
                policy("in", "Ingress", &format!("{{from: [{bank}]}}")) + &tenants,
                Some("\"from-other-tenants\""),
            ),
            (
                out("{to: [{namespaceSelector: {matchLabels: {tenant: red}}}]}") + &tenants,
                Some("allows nothing"),
            ),
            (no_ssh("Admin 5") + &ssh, Some("does not allow TCP 22")),
            (no_ssh("Baseline 5") + &ssh, None),
            (
                no_ssh("Admin 5")
                    + &ssh
                    + &egress("pass", "Admin 1", &[&to("Pass", &network("192.0.2.0/24"))]),
                None,
            ),
        ],
    );
}

#[test]
fn a_deny_of_every_pod_is_said_to_leave_outside_clients_alone_and_can_be_silenced() {
    let deny = |peer: &str| {
        let spec = format!(
            "subject: {}, ingress: [{{action: Deny, from: [{peer}]}}]",
            labelled("tenant: blue")
        );
        guardrail("a", "Admin 5", &spec)
    };
    let all = deny("{namespaces: {}}");
    let silenced = all.replace(
        "{name: a}",
        "{name: a, annotations: {fairlead/ignore-outside-clients: known}}",
    );
    assert_findings(
        "outside-clients",
        WITH_PODS,
        [
            (all.clone(), Some("not nodes or clients outside")),
            (all + &policy("in", "Ingress", ""), None),
            (deny(&labelled("tenant: green")), None),
            (silenced, None),
        ],
    );
}

#[test]
fn names_need_a_later_deny_and_linux() {
    let names = to("Accept", "{domainNames: [api.example.com]}");
    let list = egress("a", "Admin 5", &[&names]);
    assert_findings(
        "names-restrict-nothing",
        "",
        [
            (list.clone(), Some("nothing later denies")),
            (
                egress(
                    "a",
                    "Admin 5",
                    &[&names, &to("Deny", &network("169.254.169.254/32"))],
                ),
                Some("nothing later"),
            ),
            (egress("a", "Admin 5", &[&names, &to("Deny", EVERYWHERE)]), None),
            (list.clone() + &example("default-deny"), None),
            (list + &policy("none", "Egress", ""), None),
        ],
    );
    let on = |system: &str| {
        let node = format!(
            "---\n{{apiVersion: v1, kind: Node, metadata: {{name: n1, labels: {{kubernetes.io/os: {system}}}}}}}\n"
        );
        example("saas-allow-list") + &node
    };
    for (code, words) in [
        ("names-on-windows", "allow nothing"),
        ("acl-churn", "a networks peer does not"),
    ] {
        assert_findings(
            code,
            WITH_PODS,
            [(on("windows"), Some(words)), (on("linux"), None)],
        );
    }
    assert_findings("acl-churn", " --windows", [(example("no-cloud-metadata"), None)]);
}

#[test]
fn dns_is_followed_through_the_tiers() {
    let deny = to("Deny", &network("0.0.0.0/0"));
    let isolated = policy("none", "Egress", "");
    for arguments in ["", WITH_PODS] {
        assert_findings(
            "no-dns",
            arguments,
            [
                (
                    egress("a", "Admin 5", &[&deny]),
                    Some("ClusterNetworkPolicy a: the rule keeps"),
                ),
                (
                    egress("a", "Admin 5", &[&deny]) + &policy("out", "Egress", "{}"),
                    Some("the rule keeps"),
                ),
                (egress("a", "Baseline 5", &[&deny]), Some("the rule keeps")),
                (egress("a", "Admin 5", &[DNS, &deny]), None),
                (
                    egress("a", "Admin 5", &[&to("Pass", "{namespaces: {}}"), &deny]),
                    None,
                ),
                (
                    egress("a", "Admin 5", &[&to("Deny", &network("192.0.2.0/24"))]),
                    None,
                ),
                (egress("a", "Admin 5", &[DNS]) + &isolated, None),
                (
                    egress("a", "Baseline 5", &[DNS]) + &isolated,
                    Some("NetworkPolicy shop/none"),
                ),
            ],
        );
    }
    let closed = guardrail(
        "a",
        "Baseline 5",
        "ingress: [{action: Deny, from: [{namespaces: {}}]}]",
    );
    assert_findings("no-dns", WITH_PODS, [(closed, Some("the DNS pods"))]);
}

#[test]
fn a_guardrail_can_cut_off_a_webhook_or_select_nothing() {
    let webhook = "---\n{apiVersion: v1, kind: Service, metadata: {name: hook, namespace: shop}, \
        spec: {selector: {app: web}, ports: [{port: 443}]}}\n---\n\
        {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: hook}, \
        webhooks: [{name: hook.example.com, clientConfig: {service: {name: hook, namespace: shop}}}]}\n";
    let closed = guardrail(
        "a",
        "Baseline 5",
        "ingress: [{action: Deny, from: [{namespaces: {}}]}]",
    );
    assert_findings(
        "webhook-cut-off",
        WITH_PODS,
        [
            (closed + webhook, Some("ClusterNetworkPolicy a")),
            (example("default-deny") + webhook, None),
            (
                egress("a", "Admin 5", &[&to("Deny", EVERYWHERE)]) + webhook,
                Some("hook.example.com"),
            ),
        ],
    );

    let of_app = |namespace: &str, app: &str| {
        let selectors = format!(
            "namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {namespace}}}}}, \
             podSelector: {{matchLabels: {{app: {app}}}}}"
        );
        egress(
            "a",
            "Admin 5",
            &[&to("Deny", &format!("{{pods: {{{selectors}}}}}"))],
        )
    };
    assert_findings(
        "selects-nothing",
        WITH_PODS,
        [
            (of_app("shop", "wbe"), Some("app=wbe")),
            (of_app("shop", "web"), None),
            (of_app("elsewhere", "web"), None),
        ],
    );
}

#[test]
fn isolation_counts_a_deny_of_everything_and_an_accept_that_undoes_a_policy() {
    let arguments = format!("{WITH_PODS} -n shop --unisolated");
    let isolated = policy("none", "Egress", "");
    assert_findings(
        "unisolated-egress",
        &arguments,
        [
            (example("default-deny"), None),
            (
                example("no-cloud-metadata"),
                Some("anything that no guardrail denies"),
            ),
            (example("saas-allow-list"), Some("Namespace shop")),
            (example("saas-allow-list") + &isolated, None),
        ],
    );
    assert_findings(
        "unisolated-ingress",
        &arguments,
        [(example("default-deny"), Some("Namespace shop"))],
    );
    let undone = egress("a", "Admin 5", &[&to("Accept", EVERYWHERE)]) + &isolated;
    let found = findings(&undone, &arguments, "unisolated-egress");
    assert!(
        found.len() == 2 && found[0].contains("an Admin Accept overrides"),
        "{found:?}"
    );
}

#[test]
fn leftovers_of_v1alpha1_fail_the_check() {
    let rule = "{action: Deny, to: [{networks: [192.0.2.0/24]}]}";
    for (rule, code) in [
        (rule.to_owned(), 0),
        (rule.replace("Deny", "Allow"), 1),
        (rule.replace("Deny,", "Deny, ports: [],"), 1),
        (to("Deny", "{namespaces: {namespaceSelector: {}}}"), 1),
    ] {
        let outcome = run_on("check -f -", egress("a", "Admin 5", &[&rule]));
        assert_eq!(outcome.code, code, "{outcome:?}");
    }
}
