//! `flows -o html`, on records that the tests write.

use std::fs;

use serde_json::{Value, json};

use super::{DOWN, ENTER, RIGHT, TAB, Viewer, deployment, list, policy, run_on};

const START: &str = "2026-01-01T00:00:00Z";
const END: &str = "2026-01-08T00:00:00Z";
const USED: &str = "Allowed and used";
const PARTLY: &str = "Allowed and partly used";
const UNUSED: &str = "Allowed but never used";
const UNKNOWN: &str = "Allowed, use unknown";

pub fn check_all(viewer: &Viewer) {
    each_cell_says_what_was_used(viewer);
    a_gap_in_the_record_makes_the_use_unknown(viewer);
    one_recorded_end_is_enough(viewer);
    a_flow_that_may_have_needed_a_rule_counts(viewer);
    recorded_names_are_text(viewer);
    five_thousand_flows_are_browsed(viewer);
}

impl Viewer {
    fn open_flows(&self, arguments: &str, objects: &[Value], record: &Value) {
        let file = self.netns.dir().join("flows.json");
        fs::write(&file, record.to_string()).unwrap();
        let command = format!("flows -o html -f - --flows {} {arguments}", file.display());
        let is_incomplete = record["nodes"][1]["error"].is_string();
        let input = list(objects.iter().cloned());
        self.open_output(command.trim_end(), &input, is_incomplete.into());
    }

    fn open_expanded(&self, arguments: &str, objects: &[Value], record: &Value) {
        self.open_flows(arguments, objects, record);
        self.browser.click("#expand");
    }

    /// A search brings the cell into view.
    #[track_caller]
    fn assert_pair(&self, from: &str, to: &str, verdict: &str) {
        self.browser.evaluate(&format!(
            "Object.entries({}).forEach(([id, value]) => \
             Object.assign(document.getElementById(id), {{value}}).dispatchEvent(new Event('input')))",
            json!({"from": from, "to": to})
        ));
        self.assert_cell(&format!("{from} to {to}: {verdict}"));
    }

    #[track_caller]
    fn assert_pair_with(&self, from: &str, to: &str, verdict: &str, details: &[&str]) {
        self.assert_pair(from, to, verdict);
        self.click_cell(&format!("{from} to {to}"));
        self.assert_details(details);
    }
}

/// An end is a Deployment, an address or `name@address`.
fn flow(from: &str, to: &str, port: &str) -> Value {
    let end = |end: &str| match (end.rsplit_once('@'), end.split_once('/')) {
        (Some((name, address)), _) => json!({"address": address, "name": name}),
        (None, Some((_, app))) => json!({"workload": end, "kind": "Deployment", "labels": {"app": app}}),
        (None, None) => json!({"address": end}),
    };
    json!({"from": end(from), "to": end(to), "port": port, "verdict": "allowed", "count": 1234,
        "firstSeen": START, "lastSeen": END})
}

fn with(mut object: Value, keys: Value) -> Value {
    object
        .as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    object
}

fn record<'a>(namespaces: impl IntoIterator<Item = &'a str>, flows: Vec<Value>) -> Value {
    let week = json!({"periods": [{"from": START, "until": END}], "ongoing": true});
    let recorded = Value::from_iter(namespaces.into_iter().map(|name| (name, week.clone())));
    json!({"flows": flows, "recorded": recorded, "nodes": nodes(json!({}))})
}

/// Two Linux nodes, of which the second has these keys.
fn nodes(keys: Value) -> Value {
    json!([{"name": "node-1", "os": "linux"}, with(json!({"name": "node-2", "os": "linux"}), keys)])
}

fn app(name: &str) -> Value {
    json!({"podSelector": {"matchLabels": {"app": name}}})
}

fn with_pod_spec(mut workload: Value, spec: Value) -> Value {
    workload["spec"]["template"]["spec"] = spec;
    workload
}

fn shop() -> Vec<Value> {
    let from = |apps: &[&str], port| json!({"from": Vec::from_iter(apps.iter().map(|name| app(name))), "ports": [{"port": port}]});
    let to = |cidr| json!({"to": [{"ipBlock": {"cidr": cidr}}], "ports": [{"port": 443}]});
    let egress = json!([{"to": [{"podSelector": {}}]}, to("203.0.113.0/24")]);
    let by_name = |pattern| {
        json!({"action": "Accept", "to": [{"domainNames": [pattern]}],
        "protocols": [{"tcp": {"destinationPort": {"number": 443}}}]})
    };
    let subject = json!({"pods": {"namespaceSelector": {}, "podSelector": app("web")["podSelector"]}});
    let mut objects = Vec::from(["web", "api", "db", "report"].map(|name| deployment("shop", name)));
    objects.extend([
        policy(
            "shop",
            "default-deny",
            json!({"podSelector": {}, "ingress": [], "egress": egress}),
        ),
        policy(
            "shop",
            "api",
            with(
                app("api"),
                json!({"ingress": [from(&["web"], 8080), from(&["web"], 9090)]}),
            ),
        ),
        policy(
            "shop",
            "db",
            with(app("db"), json!({"ingress": [from(&["api", "report"], 5432)]})),
        ),
        json!({"apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy",
            "metadata": {"name": "names"}, "spec": {"tier": "Admin", "priority": 1, "subject": subject,
            "egress": [by_name("pay.example.com"), by_name("old.example.com")]}}),
    ]);
    objects
}

fn shop_flows() -> Vec<Value> {
    let cause = json!({"direction": "ingress", "policies": ["shop/db"]});
    vec![
        flow("shop/web", "shop/api", "8080/tcp"),
        flow("shop/api", "shop/db", "5432/tcp"),
        flow("shop/api", "files.example.com@203.0.113.9", "443/tcp"),
        flow("shop/web", "pay.example.com@198.51.100.7", "443/tcp"),
        with(
            flow("shop/web", "shop/db", "5432/tcp"),
            json!({"verdict": "denied", "deniedBy": cause}),
        ),
        with(
            flow("shop/db", "shop/web", "80/tcp"),
            json!({"verdict": "would-deny"}),
        ),
        flow("shop/report", "shop/web", "80/tcp"),
        flow("shop/retired", "shop/api", "7000/tcp"),
    ]
}

fn shop_with(more: impl IntoIterator<Item = Value>) -> Value {
    record(["shop"], shop_flows().into_iter().chain(more).collect())
}

fn each_cell_says_what_was_used(viewer: &Viewer) {
    viewer.open_flows("", &shop(), &shop_with([]));
    assert!(
        viewer
            .browser
            .text("#totals")
            .contains("1 namespace recorded for 7 days")
    );
    viewer.assert_cell(
        "shop to shop: 3 of 16 pairs allowed: 1 used, 1 partly used, 1 never used; 3 with denied attempts",
    );
    let times = "2026-01-01 00:00:00 to 2026-01-08 00:00:00 UTC";
    viewer.assert_pair_with(
        "shop/api",
        "shop/db",
        USED,
        &["5432/tcp · allowed · 1,234 times", times],
    );
    viewer.assert_pair_with(
        "shop/web",
        "shop/api",
        PARTLY,
        &["In the record of shop: 7 days between"],
    );
    let unused = viewer.browser.text("#details .section");
    assert!(
        unused.contains("TCP 9090") && unused.contains("shop/api spec.ingress[1]"),
        "{unused}"
    );
    assert!(
        !unused.contains("8080") && !unused.contains("ingress[0]"),
        "{unused}"
    );
    assert!(
        !unused
            .split_once("Ingress")
            .unwrap()
            .1
            .contains("Other flows use this rule")
    );
    viewer.assert_pair_with("shop/report", "shop/db", UNUSED, &["shop/db spec.ingress[0]"]);
    let details = viewer.browser.text("#details");
    assert!(
        details
            .split_once("Ingress")
            .unwrap()
            .1
            .contains("Other flows use this rule")
    );

    let attempts = "Denied, with attempts";
    viewer.assert_pair_with(
        "shop/web",
        "shop/db",
        attempts,
        &["5432/tcp · denied", "By shop/db (ingress)"],
    );
    viewer.assert_pair_with("shop/db", "shop/web", attempts, &["would-deny"]);
    viewer.assert_pair_with("shop/report", "shop/web", attempts, &["These policies deny it"]);
    viewer.assert_pair("shop/db", "shop/api", "Denied");

    viewer.assert_pair("shop/api", "IP addresses", USED);
    viewer.assert_pair_with(
        "shop/db",
        "IP addresses",
        UNUSED,
        &["203.0.113.0/24", "spec.egress[1]"],
    );
    viewer.assert_pair_with(
        "shop/web",
        "IP addresses",
        PARTLY,
        &["pay.example.com (198.51.100.7)"],
    );
    let unused = viewer.browser.text("#details .section");
    assert!(
        unused.contains("old.example.com") && !unused.contains("pay."),
        "{unused}"
    );
    viewer.assert_pair_with("shop/api", "files.example.com", "Used", &["203.0.113.9"]);
    viewer.assert_pair_with("shop/retired", "shop/api", "Used", &["7000/tcp"]);
}

/// The first pair has no flow and the second has one, so the script judges one and the command the other.
fn a_gap_in_the_record_makes_the_use_unknown(viewer: &Viewer) {
    let check = |arguments, objects: &[Value], keys: Value, reason| {
        viewer.open_expanded(arguments, objects, &with(shop_with([]), keys));
        let cells = viewer.cells();
        assert!(
            !cells
                .iter()
                .any(|cell| cell.contains("never used") || cell.contains("partly")),
            "{reason}: {cells:#?}"
        );
        viewer.assert_pair_with("shop/report", "shop/db", UNKNOWN, &[reason]);
    };
    let out_until = |until| {
        let outage = json!({"from": START, "until": until, "namespaces": ["shop"]});
        json!({"nodes": nodes(json!({"outages": [outage]}))})
    };
    let loss = json!({"count": 2, "lastLost": END});
    for (keys, reason) in [
        (json!({"recorded": {}}), "the namespace shop is not recorded"),
        (json!({"recorded": null}), "does not say when"),
        (json!({"lost": 2}), "lost flows"),
        (json!({"lost": 2, "losses": {"shop": loss}}), "lost flows"),
        (json!({"lost": 2, "losses": {"": loss}}), "lost flows"),
        (
            json!({"nodes": nodes(json!({"error": "timed out"}))}),
            "some nodes (node-2)",
        ),
        (
            json!({"nodes": nodes(json!({"notRecording": "the mode is off"}))}),
            "some nodes (node-2)",
        ),
        (
            out_until("2026-01-04T00:00:00Z"),
            "(node-2) missed much of the time",
        ),
        (json!({"partial": true}), "which others there are"),
        (json!({"filter": {"denied": true}}), "--denied"),
    ] {
        check("", &shop(), keys, reason);
    }
    check("--denied", &shop(), json!({}), "--denied");
    check("--since 1s", &shop(), json!({}), "--since");
    let mut objects = shop();
    objects.push(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-3"}}));
    check("", &objects, json!({}), "some nodes (node-3)");

    viewer.open_flows(
        "",
        &shop(),
        &with(shop_with([]), out_until("2026-01-01T00:05:00Z")),
    );
    viewer.assert_pair_with("shop/report", "shop/db", UNUSED, &["6 days between"]);
    let warnings = viewer
        .browser
        .evaluate("document.querySelector('#warnings').textContent");
    assert!(
        warnings.to_string().contains("node-2 for 5 minutes"),
        "{warnings}"
    );

    // Neither another namespace's loss nor a Windows node hides a flow of these Linux pods.
    let windows = nodes(json!({"os": "windows", "notRecording": "Windows"}));
    let keys = json!({"lost": 2, "losses": {"other": loss}, "nodes": windows});
    viewer.open_flows("", &shop(), &with(shop_with([]), keys));
    viewer.assert_pair("shop/report", "shop/db", UNUSED);
    viewer.assert_pair("shop/web", "shop/api", PARTLY);
}

fn one_recorded_end_is_enough(viewer: &Viewer) {
    let on_windows = |name| {
        with_pod_spec(
            deployment("a", name),
            json!({"nodeSelector": {"kubernetes.io/os": "windows"}}),
        )
    };
    let objects = [
        deployment("a", "linux"),
        on_windows("iis"),
        on_windows("mssql"),
        with_pod_spec(deployment("a", "exporter"), json!({"hostNetwork": true})),
        deployment("b", "other"),
        deployment("c", "unrecorded"),
    ];
    let flows = vec![
        flow("a/iis", "a/linux", "80/tcp"),
        flow("c/unrecorded", "c/unrecorded", "80/tcp"),
    ];
    let record = record(["a", "b"], flows);
    viewer.open_flows("", &objects, &record);
    viewer.assert_pair("a/iis", "a/linux", PARTLY);
    viewer.assert_pair("a/linux", "a/iis", UNUSED);
    viewer.assert_pair("c/unrecorded", "a/linux", UNUSED);
    viewer.assert_pair("b/other", "a/iis", UNUSED);
    viewer.assert_pair("c/unrecorded", "c/unrecorded", USED);
    viewer.assert_pair("c/unrecorded", "IP addresses", UNKNOWN);
    viewer.assert_pair_with("a/iis", "a/mssql", UNKNOWN, &["Windows nodes record nothing"]);
    viewer.assert_pair_with("a/linux", "a/exporter", UNKNOWN, &["host's network"]);

    viewer.open_flows("-n a", &objects, &record);
    viewer.assert_pair("b/other", "a/linux", UNUSED);
    viewer.assert_pair_with("b/other", "a/iis", UNKNOWN, &["-n left out"]);
    viewer.assert_pair("b/other", "b/other", "Does not apply");

    viewer.open_flows(
        "",
        &objects,
        &with(record, json!({"nodes": nodes(json!({"os": "windows"}))})),
    );
    viewer.assert_pair("a/linux", "a/iis", UNUSED);
    viewer.assert_pair_with("b/other", "a/iis", UNKNOWN, &["does not say where its pods run"]);
}

fn a_flow_that_may_have_needed_a_rule_counts(viewer: &Viewer) {
    let mut objects = shop();
    let mut dns = deployment("kube-system", "coredns");
    dns["spec"]["template"]["metadata"]["labels"] = json!({"k8s-app": "kube-dns"});
    let to_dns = json!([{"to": [{"namespaceSelector": {}}], "ports": [{"protocol": "UDP", "port": 53}]}]);
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1"}, "spec": {"podCIDR": "198.18.0.0/24"}});
    objects.extend([
        dns,
        node,
        deployment("edge", "proxy"),
        policy(
            "shop",
            "dns",
            json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": to_dns}),
        ),
    ]);
    objects.push(policy(
        "shop",
        "web",
        with(app("web"), json!({"ingress": [{"ports": [{"port": 8000}]}]})),
    ));
    let open = |more: Vec<Value>| viewer.open_flows("", &objects, &shop_with(more));

    let pairs = [
        ("shop/api", "kube-system/coredns", USED),
        ("shop/db", "kube-system/coredns", UNKNOWN),
        ("shop/report", "shop/db", UNKNOWN),
        ("edge/proxy", "shop/web", UNKNOWN),
        ("shop/report", "kube-system/coredns", UNKNOWN),
    ];
    open(Vec::new());
    for (from, to, _) in pairs {
        viewer.assert_pair(from, to, UNUSED);
    }
    let mut renamed = flow("shop/report", "shop/db", "5432/tcp");
    renamed["from"]["workload"] = "shop/old-report".into();
    let mut masqueraded = flow("192.0.2.2", "shop/web", "8000/tcp");
    masqueraded["from"]["node"] = "node-2".into();
    open(vec![
        with(flow("shop/api", "192.0.2.53", "53/udp"), json!({"exempt": true})),
        flow("shop/db", "198.18.0.7", "53/udp"),
        flow("shop/report", "192.0.2.7", "5353/udp"),
        renamed,
        masqueraded,
        flow("shop/web", "198.51.100.8", "443/tcp"),
        with(
            flow("shop/web", "shop/api", "9090/tcp"),
            json!({"verdict": "denied"}),
        ),
    ]);
    for (from, to, verdict) in pairs {
        viewer.assert_pair(from, to, verdict);
    }
    viewer.assert_pair("shop/web", "shop/api", &format!("{USED}, with denied attempts"));
    viewer.assert_pair_with("shop/web", "IP addresses", PARTLY, &["old.example.com"]);
    assert!(
        !viewer
            .browser
            .text("#details .section")
            .contains("old.example.com")
    );
}

fn recorded_names_are_text(viewer: &Viewer) {
    let name = "</script><img/src=x/onerror=alert(1)>";
    let cause = json!({"direction": "egress", "policies": [name]});
    let denied = flow(&format!("shop/{name}"), &format!("{name}@192.0.2.1"), "80/tcp");
    viewer.open_flows(
        "",
        &shop(),
        &shop_with([with(denied, json!({"verdict": "denied", "deniedBy": cause}))]),
    );
    viewer.assert_pair_with(
        &format!("shop/{name}"),
        name,
        "Denied attempts",
        &[&format!("By {name}")],
    );
    assert_eq!(viewer.browser.evaluate("document.images.length"), 0);
}

/// Each workload reaches all of its namespace but the last, and is reached from six addresses of its own.
fn five_thousand_flows_are_browsed(viewer: &Viewer) {
    let namespaces = Vec::from_iter((0..10).map(|team| format!("team-{team:02}")));
    let mut objects = Vec::new();
    let mut flows = Vec::new();
    for (team, namespace) in namespaces.iter().enumerate() {
        let rule = json!({"from": [{"podSelector": {}}, {"ipBlock": {"cidr": "198.18.0.0/15"}}], "ports": [{"port": 80}]});
        objects.push(policy(
            namespace,
            "own",
            json!({"podSelector": {}, "ingress": [rule]}),
        ));
        let name = |app| format!("{namespace}/app-{app:02}");
        for app in 0..20 {
            objects.push(deployment(namespace, &format!("app-{app:02}")));
            flows.extend((0..19).map(|other| flow(&name(app), &name(other), "80/tcp")));
            flows.extend((0..6).map(|client| {
                flow(
                    &format!("198.18.{team}.{}", app * 6 + client),
                    &name(app),
                    "80/tcp",
                )
            }));
        }
    }
    viewer.open_flows(
        "",
        &objects,
        &record(namespaces.iter().map(String::as_str), flows),
    );
    let browser = &viewer.browser;
    assert!(
        browser
            .text("#totals")
            .contains("200 workloads · 10 policies · 5,000 flows")
    );
    viewer.assert_cell("team-01 to team-01: 400 of 400 pairs allowed: 380 used, 20 never used");

    // The first rows are the two external peers and the outside ones.
    browser.click("#collapse");
    browser.press(&[TAB, &DOWN.repeat(3)].concat());
    viewer.assert_details(&["Outside peers", "1,200 flows", "Show more"]);
    browser.press(&[DOWN, &RIGHT.repeat(3), ENTER, DOWN, &RIGHT.repeat(20)].concat());
    viewer.assert_details(&[
        "team-00/app-00 → team-00/app-19",
        UNUSED,
        "team-00/own spec.ingress[0]",
    ]);
    browser.click("#expand");
    assert!(viewer.cells().len() < 1000);
    viewer.assert_pair("198.18.9.119", "team-09/app-19", "Used");
}

#[test]
fn a_saved_record_is_listed_and_filtered() {
    let record = shop_with([flow("other/a", "other/b", "80/tcp")]).to_string();
    let listed = |options: &str| {
        let saved = run_on(format!("flows --flows - -o json {options}").trim_end(), &record).json();
        (
            saved["flows"].as_array().unwrap().len(),
            saved["filter"]["denied"] == true,
        )
    };
    assert_eq!(
        ["", "-n shop", "--denied", "--since 1s"].map(listed),
        [(9, false), (8, false), (2, true), (0, false)]
    );
    let table = run_on("flows --flows - --denied", &record);
    assert!(
        table.code == 0 && table.out.contains("shop/db (ingress)"),
        "{table:?}"
    );

    let of_shop = with(shop_with([]), json!({"filter": {"namespace": "shop"}})).to_string();
    for (arguments, error) in [
        ("--flows - -n other", "only the flows of shop"),
        ("--flows - -f shop", "-o html"),
        ("--flows - -f - -o html", "standard input"),
    ] {
        let refused = run_on(&format!("flows {arguments}"), &of_shop);
        assert!(refused.code == 2 && refused.err.contains(error), "{refused:?}");
    }
}

#[test]
fn the_matrix_lists_domain_names_apart_from_pods() {
    let text = run_on("matrix -f -", list(shop())).out;
    let under = |heading| {
        let mut sections = text.split("\n\n");
        sections
            .find(|section| section.starts_with(heading))
            .expect(&text)
    };
    assert!(under("Also allowed, by domain name").contains("pay.example.com"));
    let of_pods = under("Also allowed, for pods that are not in the input");
    assert!(
        of_pods.contains("any pod in shop") && !of_pods.contains("example.com"),
        "{text}"
    );
}

#[test]
fn a_diff_lists_domain_names_apart_from_pods() {
    let directory = tempfile::tempdir().unwrap();
    let old = directory.path().join("old.json");
    fs::write(
        &old,
        list(
            shop()
                .into_iter()
                .filter(|object| object["metadata"]["name"] != "names"),
        ),
    )
    .unwrap();
    let diff = |options| run_on(&format!("diff {} - -o {options}", old.display()), list(shop())).out;
    for text in ["text", "markdown"].map(diff) {
        let (_, table) = text.split_once("Opened by domain name").expect(&text);
        assert!(
            table.contains("pay.example.com") && !text.contains("not in the input"),
            "{text}"
        );
    }
}
