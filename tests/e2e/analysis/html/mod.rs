//! `matrix -o html` and `flows -o html`, in headless Chromium with no network.

mod flows;

use std::collections::BTreeSet;
use std::fs;

use fairlead_testkit::{Browser, Netns, require};
use serde_json::{Value, json};

use super::run_on;

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";
const END: &str = "\u{e010}";
const RIGHT: &str = "\u{e014}";
const DOWN: &str = "\u{e015}";

struct Viewer {
    browser: Browser,
    netns: Netns,
}

impl Viewer {
    fn open(&self, arguments: &str, input: &str) {
        self.open_output(&format!("matrix -o html {arguments}"), input, 0);
    }

    fn open_output(&self, command: &str, input: &str, code: i32) {
        let outcome = run_on(command, input);
        assert_eq!(outcome.code, code, "{}", outcome.err);
        let file = self.netns.dir().join("matrix.html");
        fs::write(&file, outcome.out).unwrap();
        self.browser.open(&file);
    }

    /// What a screen reader says of each cell that is drawn.
    fn cells(&self) -> Vec<String> {
        let labels = "[...document.querySelectorAll('[role=gridcell]')].map((cell) => cell.ariaLabel)";
        serde_json::from_value(self.browser.evaluate(labels)).unwrap()
    }

    #[track_caller]
    fn assert_cell(&self, label: &str) {
        let cells = self.cells();
        assert!(cells.iter().any(|cell| cell == label), "{label}: {cells:#?}");
    }

    fn click_cell(&self, pair: &str) {
        self.browser.click(&format!("[aria-label^='{pair}:']"));
    }

    #[track_caller]
    fn assert_details(&self, parts: &[&str]) {
        let details = self.browser.text("#details");
        assert!(
            parts.iter().all(|part| details.contains(part)),
            "{parts:?}: {details}"
        );
    }
}

fn deployment(namespace: &str, name: &str) -> Value {
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": namespace, "name": name},
        "spec": {"template": {"metadata": {"labels": {"app": name}}}}})
}

fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn list(items: impl IntoIterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}).to_string()
}

#[test]
fn the_page_works_in_a_browser() {
    let netns = require!(Netns::new("browser"));
    let browser = require!(Browser::start(&netns));
    let viewer = Viewer { browser, netns };
    a_click_gives_the_ports_and_the_rules(&viewer);
    it_has_a_dark_mode(&viewer.browser);
    it_agrees_with_the_json(&viewer);
    it_shows_exposure_and_what_was_not_evaluated(&viewer);
    names_are_text(&viewer);
    two_thousand_workloads_are_browsed_by_keyboard(&viewer);
    flows::check_all(&viewer);
    assert_eq!(viewer.browser.console(), json!([]));
    it_may_not_use_the_network(&viewer.browser);
}

fn a_click_gives_the_ports_and_the_rules(viewer: &Viewer) {
    viewer.open("-f ../../../examples/shop", "");
    viewer.assert_cell("shop to shop: 2 of 6 pairs allowed");
    viewer.assert_cell("shop/db to shop/db: Does not apply");
    viewer.click_cell("shop/api to shop/db");
    viewer.assert_details(&[
        "TCP 5432",
        "shop/api spec.egress[0]",
        "shop/db spec.ingress[0]",
        "policies.yaml:55",
    ]);
    viewer.click_cell("shop/frontend to shop/db");
    viewer.assert_details(&["Denied", "shop/default-deny", "policies.yaml:2"]);
    viewer.click_cell("IP addresses to shop/frontend");
    viewer.assert_details(&["TCP 80", "any address"]);

    viewer.browser.click("[role=rowheader][title=shop]");
    viewer.assert_cell("shop to shop/db: 1 of 2 pairs allowed");
}

fn it_has_a_dark_mode(browser: &Browser) {
    let backgrounds = ["dark", "light"].map(|scheme| {
        browser.prefer_color_scheme(scheme);
        browser.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))")
    });
    assert!(
        backgrounds[0].as_u64() < Some(50) && backgrounds[1].as_u64() > Some(200),
        "{backgrounds:?}"
    );
}

fn it_agrees_with_the_json(viewer: &Viewer) {
    viewer.open("-f shop", "");
    viewer.browser.click("#expand");
    let is_of_workloads = |pair: &&str| pair.matches('/').count() == 2;
    let cells = viewer.cells();
    let drawn: BTreeSet<_> = cells
        .iter()
        .filter_map(|cell| Some(cell.split_once(": Allowed")?.0))
        .filter(is_of_workloads)
        .map(String::from)
        .collect();
    let matrix = run_on("matrix -f shop -o json", "").json();
    let listed: BTreeSet<_> = ["connections", "replicas"]
        .iter()
        .flat_map(|key| matrix[key].as_array().unwrap())
        .filter_map(|pair| {
            Some(format!(
                "{} to {}",
                pair["from"]["workload"].as_str()?,
                pair["to"]["workload"].as_str()?
            ))
        })
        .collect();
    assert!(!listed.is_empty());
    assert_eq!(drawn, listed);
}

fn it_shows_exposure_and_what_was_not_evaluated(viewer: &Viewer) {
    let from_team = json!({"podSelector": {}, "ingress": [
        {"from": [{"namespaceSelector": {"matchLabels": {"team": "x"}}}], "ports": [{"port": 5432}]}]});
    let input = list([
        deployment("closed", "vault"),
        policy("closed", "deny", json!({"podSelector": {}})),
        deployment("data", "db"),
        policy("data", "team", from_team),
        deployment("open", "web"),
        json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "other"}}),
    ]);
    viewer.open("-f -", &input);
    viewer.assert_cell("Other pods to closed: Denied");
    viewer.assert_cell("Other pods to open: Allowed on all ports");
    viewer.click_cell("Other pods to data");
    viewer.assert_details(&["TCP 5432", "team=x", "data/team spec.ingress[0]"]);
    viewer.browser.click("#warnings summary");
    assert!(viewer.browser.text("#warnings").contains("CiliumNetworkPolicy"));

    viewer.open("-f - -n data", &input);
    viewer.assert_cell("data/db to open: Allowed on all ports");
    viewer.assert_cell("closed to open: Does not apply");
}

fn names_are_text(viewer: &Viewer) {
    let name = "</script><img src=x onerror=alert(1)><!-- SCRIPT -->";
    let open = json!({"podSelector": {}, "ingress": [{}]});
    viewer.open("-f -", &list([deployment("a", name), policy("a", name, open)]));
    viewer.click_cell(&format!("a/{name} to a/{name}"));
    viewer.assert_details(&[&format!("a/{name} spec.ingress[0]")]);
    assert_eq!(viewer.browser.evaluate("document.images.length"), 0);
}

fn two_thousand_workloads_are_browsed_by_keyboard(viewer: &Viewer) {
    let mut objects = Vec::new();
    for team in 0..100 {
        let namespace = format!("team-{team:02}");
        objects.extend((0..20).map(|app| deployment(&namespace, &format!("app-{app:02}"))));
        if team % 2 == 1 {
            let first = json!({"podSelector": {"matchLabels": {"app": "app-00"}}});
            let spec =
                json!({"podSelector": {}, "ingress": [{"from": [first], "ports": [{"port": 8000 + team}]}]});
            objects.push(policy(&namespace, "from-first", spec));
        }
    }
    viewer.open("-f -", &list(objects));
    let browser = &viewer.browser;
    let size = fs::metadata(viewer.netns.dir().join("matrix.html"))
        .unwrap()
        .len();
    assert!(size < 1_000_000, "{size} bytes for two million allowed pairs");
    viewer.assert_cell("team-01 to team-01: 20 of 400 pairs allowed");

    // From the last button, Tab reaches the grid, whose first rows are the two external peers.
    browser.click("#collapse");
    browser.press(&[TAB, &DOWN.repeat(4), &RIGHT.repeat(4), ENTER, DOWN, RIGHT].concat());
    viewer.assert_details(&["team-01/app-00 → team-01/app-00", "TCP 8001"]);

    browser.click("#expand");
    browser.press(&[TAB, TAB, &DOWN.repeat(4), END].concat());
    viewer.assert_cell("team-00/app-00 to team-99/app-19: Denied");
    assert_eq!(
        browser.evaluate("document.querySelector('[role=grid]').ariaRowCount"),
        "2103"
    );
    assert!(viewer.cells().len() < 1000);

    browser.press(&["/", "99/app-00", TAB, "team-99 app-07", ENTER, DOWN, RIGHT].concat());
    assert_eq!(viewer.cells().len(), 4);
    viewer.assert_details(&["team-99/app-00 → team-99/app-07", "TCP 8099"]);
}

fn it_may_not_use_the_network(browser: &Browser) {
    let violation = browser.evaluate(
        "new Promise((resolve) => {
            document.addEventListener('securitypolicyviolation', (event) => resolve(event.effectiveDirective));
            fetch('http://192.0.2.1/').catch(() => {});
        })",
    );
    assert_eq!(violation, "connect-src");
}

#[test]
fn the_page_grows_with_the_rules_and_not_with_the_pairs() {
    let size = |workloads| {
        let objects = (0..workloads).flat_map(|number| {
            let name = format!("app-{number}");
            let spec =
                json!({"podSelector": {"matchLabels": {"app": name}}, "ingress": [{}], "egress": [{}]});
            [deployment("a", &name), policy("a", &name, spec)]
        });
        run_on("matrix -f - -o html", list(objects)).out.len()
    };
    let [few, some, many] = [20, 40, 60].map(size);
    assert!((many - some) * 10 < (some - few) * 11, "{few}, {some}, {many}");
}
