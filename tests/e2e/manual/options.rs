//! The options that the pages mention.

use std::collections::BTreeSet;

use super::{Page, words};

/// Other programs' options that a page mentions without the program's name.
const OTHERS: [&str; 14] = [
    "--enable-dsr",
    "--network-plugin",
    "--network-policy",
    "--no-hooks",
    "--node-init-taints",
    "--node-taints",
    "--privileged",
    "--register-with-taints",
    "--reset-then-reuse-values",
    "--reuse-values",
    "--set",
    "--wait",
    "--help",
    "--version",
];

#[test]
fn every_option_that_a_page_names_exists() {
    let reference = Page::read("docs/reference/commands.md");
    let generated = reference.text.split_once("<!--").unwrap().1;
    let known: BTreeSet<_> = words(generated).chain(OTHERS).collect();
    let mut unknown = Vec::new();
    for page in Page::all() {
        for code in page.code() {
            let line = code.trim_start_matches(['$', '>', ' ']);
            if ["--", "fairlead ", "fairlead.exe "]
                .iter()
                .any(|start| line.starts_with(start))
            {
                let wrong = words(line).filter(|word| word.starts_with("--") && !known.contains(word));
                unknown.extend(wrong.map(|option| format!("{}: {option}", page.path.display())));
            }
        }
    }
    assert!(unknown.is_empty(), "{unknown:#?}");
}
