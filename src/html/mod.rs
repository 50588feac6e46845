//! Writes the matrix, with or without recorded flows, as one HTML file that needs no server and no network.
//!
//! The script in `page/` only draws what `data` has decided.

mod data;
mod numbered;
mod usage;

use base64::prelude::{BASE64_STANDARD, Engine};
use fairlead_manifests::Snapshot;
use fairlead_policy_analysis::ClusterView;
use sha2::{Digest, Sha256};

use self::data::Data;
pub use self::usage::{Span, Traffic};
use crate::{output, progress};

const TEMPLATE: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
/// Each module comes after those that it imports.
const MODULES: [&str; 10] = [
    include_str!("page/dom.js"),
    include_str!("page/axis.js"),
    include_str!("page/matrix.js"),
    include_str!("page/usage.js"),
    include_str!("page/marks.js"),
    include_str!("page/grid.js"),
    include_str!("page/cards.js"),
    include_str!("page/details.js"),
    include_str!("page/usage_details.js"),
    include_str!("page/main.js"),
];

/// `warnings` say what the result leaves out. They go on the page, which others see without standard error.
pub fn print(
    snapshot: &Snapshot,
    view: &ClusterView<'_>,
    namespace: Option<&str>,
    warnings: &[String],
    traffic: Option<&Traffic<'_>>,
) -> anyhow::Result<()> {
    let data = progress::during("Evaluating the policies".into(), || {
        Data::of(snapshot, view, namespace, warnings, traffic)
    });
    output::print(&page(&serde_json::to_string(&data)?))
}

fn page(json: &str) -> String {
    // Joined into one module, they need no imports.
    let script = MODULES.iter().flat_map(|module| module.lines());
    let script = join(script.filter(|line| !line.starts_with("import ")));
    let style = join(STYLE.lines());
    let policy = format!(
        "default-src 'none'; script-src {}; style-src {}; base-uri 'none'; form-action 'none'",
        hash_source(&script),
        hash_source(&style)
    );
    // With no `<`, no name can end the element that holds the data.
    let json = json.replace('<', r"\u003c");
    let scripts = format!(
        r#"<script id="data" type="application/json">{json}</script><script type="module">{script}</script>"#
    );
    // The data goes in last, so that it is never searched for a placeholder.
    TEMPLATE
        .replace("@POLICY@", &policy)
        .replace("<!-- STYLE -->", &format!("<style>{style}</style>"))
        .replace("<!-- SCRIPT -->", &scripts)
}

/// A browser hashes the text with line feeds, whatever the checkout had.
fn join<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(lines).join("\n")
}

fn hash_source(text: &str) -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text)))
}
