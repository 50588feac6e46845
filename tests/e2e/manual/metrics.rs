//! docs/reference/metrics.md, against the agent's source and against what running agents serve.

use std::collections::BTreeSet;
use std::fs;

use fairlead_testkit::repo_root;

use super::{Page, files, words};

/// What the encoder appends to the name of each type.
const SUFFIXES: [(&str, &str); 2] = [("counter", "_total"), ("info", "_info")];

/// A row of the page.
#[derive(Debug)]
struct Metric {
    name: String,
    labels: BTreeSet<String>,
    kind: String,
}

impl Metric {
    /// The name under which it is registered, with the prefix.
    fn family(&self) -> &str {
        let suffix = SUFFIXES
            .iter()
            .find(|(kind, _)| *kind == self.kind)
            .map_or("", |(_, suffix)| suffix);
        self.name
            .strip_suffix(suffix)
            .unwrap_or_else(|| panic!("{self:?} must end in {suffix}"))
    }
}

fn documented() -> Vec<Metric> {
    let page = Page::read("docs/reference/metrics.md");
    let rows = page.text.lines().filter(|line| line.starts_with("| `fairlead_"));
    rows.map(|row| {
        let cells: Vec<_> = row.split('|').collect();
        let mut selector = words(cells[1]).map(str::to_owned);
        Metric {
            name: selector.next().unwrap(),
            labels: selector.collect(),
            kind: cells[2].trim().to_owned(),
        }
    })
    .collect()
}

/// Read from the source, since an agent serves a labelled metric only once it has a sample.
fn registered() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for path in files(&repo_root().join("crates"), "rs") {
        let source: String = fs::read_to_string(path).unwrap().split_whitespace().collect();
        for call in [".register(\"", "metrics.add(\"", "(\"fairlead_"] {
            let arguments = source.split(call).skip(1);
            names.extend(arguments.map(|rest| format!("fairlead_{}", words(rest).next().unwrap())));
        }
    }
    // It is registered with no prefix, as Azure CNS has it.
    assert!(names.remove("fairlead_http_request_latency_seconds"));
    names
}

#[test]
fn the_page_has_each_metric_once_and_no_other() {
    let mut missing = registered();
    for metric in documented() {
        assert!(
            missing.remove(metric.family()),
            "{} is listed twice, or does not exist",
            metric.name
        );
    }
    assert!(missing.is_empty(), "docs/reference/metrics.md lacks {missing:?}");
}

#[test]
fn every_metric_that_a_page_names_exists() {
    let names: BTreeSet<_> = documented().into_iter().map(|metric| metric.name).collect();
    for page in Page::all() {
        let is_metric =
            |word: &&str| word.starts_with("fairlead_") && !["fairlead_", "fairlead_testkit"].contains(word);
        for name in words(&page.text).filter(is_metric) {
            assert!(names.contains(name), "{} names {name}", page.path.display());
        }
    }
}

/// Each metric that real agents served must be on the page, with its type and its labels.
pub fn assert_page_fits(served: &str) {
    let page = documented();
    for family in served.split("# TYPE ").skip(1) {
        let mut lines = family.lines();
        let (name, kind) = lines.next().unwrap().split_once(' ').unwrap();
        if !name.starts_with("fairlead_") {
            assert!(
                Page::read("docs/reference/metrics.md")
                    .text
                    .contains(&format!("`{name}")),
                "docs/reference/metrics.md lacks {name}"
            );
            continue;
        }
        let row = page.iter().find(|metric| metric.family() == name);
        let row = row.unwrap_or_else(|| panic!("docs/reference/metrics.md lacks {name}"));
        let samples = lines.filter(|line| !line.starts_with('#'));
        let pairs = samples
            .filter_map(|sample| sample.split_once('{'))
            .flat_map(|(_, rest)| rest.split(','));
        let labels = pairs
            .filter_map(|pair| Some(pair.split_once('=')?.0.to_owned()))
            .filter(|label| label != "le");
        assert_eq!(
            (kind, &labels.collect()),
            (row.kind.as_str(), &row.labels),
            "{name} in docs/reference/metrics.md"
        );
    }
}
