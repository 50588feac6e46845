//! SARIF 2.1.0, with the properties that GitHub's code scanning requires.

use std::collections::BTreeMap;

use fairlead_manifests::Location;
use fairlead_model::digest::Digest;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::paths::Place;
use super::{Finding, Level, Rule, plain_lines};

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const ENCODED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// `findings` are sorted by level.
pub fn log(command: &str, findings: &[&Finding]) -> Value {
    let mut rules = Vec::new();
    let mut rule_indexes = BTreeMap::new();
    let mut occurrences = BTreeMap::new();
    let mut results = Vec::new();
    for finding in findings {
        let code = finding.rule.code;
        let rule_index = *rule_indexes.entry(code).or_insert_with(|| {
            rules.push(rule(finding.rule, finding.level));
            rules.len() - 1
        });
        let digest = Digest::of(&format!("{code}\n{}", finding.identity));
        let occurrence = occurrences.entry(digest).or_insert(0);
        *occurrence += 1;
        let suppressions = finding
            .suppression
            .iter()
            .map(|reason| json!({"kind": "inSource", "justification": plain_lines(reason)}));
        results.push(json!({
            "ruleId": code,
            "ruleIndex": rule_index,
            "level": level(finding.effective_level()),
            "message": {"text": escape(&finding.message)},
            "locations": [location(&finding.location)],
            // GitHub's upload action adds `primaryLocationLineHash`, and warns of one that is not its own.
            "partialFingerprints": {"fairlead/v1": format!("{digest}:{occurrence}")},
            "suppressions": Vec::from_iter(suppressions),
        }));
    }
    // An upload replaces the last one of the same tool, so each command is a tool of its own.
    let driver = json!({
        "name": format!("fairlead {command}"),
        "semanticVersion": env!("CARGO_PKG_VERSION"),
        "rules": rules,
    });
    json!({"$schema": SCHEMA, "version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]})
}

fn rule(rule: &Rule, default_level: Level) -> Value {
    json!({
        "id": rule.code,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": format!("{} {}", rule.summary, rule.help)},
        "help": {"text": rule.help},
        "defaultConfiguration": {"level": level(default_level)},
    })
}

fn level(level: Level) -> &'static str {
    match level {
        Level::Error => "error",
        Level::Warning => "warning",
        Level::Note => "note",
    }
}

/// GitHub refuses a result with no file or line, so what has no file is given its source's name.
fn location(location: &Location) -> Value {
    let encode = |path: &str| utf8_percent_encode(path, ENCODED_IN_PATH).to_string();
    let artifact = match Place::of(location) {
        Place::Repository(path) => json!({"uri": encode(&path), "uriBaseId": "%SRCROOT%"}),
        Place::Elsewhere(path) => json!({"uri": format!("file:///{}", encode(path.trim_start_matches('/')))}),
        Place::NoFile(source) => json!({"uri": encode(source)}),
    };
    let region = json!({"startLine": location.line.unwrap_or(1).max(1)});
    json!({"physicalLocation": {"artifactLocation": artifact, "region": region}})
}

/// In a message, `{0}` is a placeholder and `[text](target)` is a link.
fn escape(message: &str) -> String {
    plain_lines(message)
        .replace('{', "{{")
        .replace('}', "}}")
        .replace("](", "] (")
}
