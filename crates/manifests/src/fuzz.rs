//! Mutation fuzzing of the reader: whatever the text, it gives a snapshot or a diagnostic with a location.
//! Raise `PROPTEST_CASES` and set `PROPTEST_RNG_SEED` for a longer search.

use fairlead_model::address::{parse_address, parse_cidr};
use fairlead_model::network::PoolConfigRules;
use fairlead_model::ports::{PortSet, Ports};
use fairlead_testkit::{arbitrary, repo_root};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{Purpose, Reader};

const SEEDS: [&str; 4] = [
    "tests/e2e/analysis/mistakes.yaml",
    "tests/e2e/analysis/shop/app.yaml",
    "tests/e2e/analysis/shop/policies.yaml",
    "examples/node-network-config.yaml",
];
const SPLICES: [&str; 26] = [
    "",
    "null",
    "[]",
    "{}",
    "0",
    "-1",
    "65536",
    "1e99",
    "''",
    "true",
    "é.[é",
    "::ffff:0:0/95",
    "0.0.0.0/0",
    "1.2.3.4/",
    "&a x",
    "*a",
    "{? [k] : v}",
    "{<<: {a: b}}",
    "List",
    "\n",
    "\n---\n",
    "\r",
    "\t",
    "{{ x }}",
    "- ",
    "\"",
];
const FRAGMENTS: [&str; 16] = [
    "1.2.3.", "04", "0", "96", "256", "65535", "::", "::ffff:", "/", "-", ",", "+", " ", "/udp", "all", "é",
];

proptest! {
    #![proptest_config(arbitrary::seeded(1500))]

    #[test]
    fn addresses_and_ports_are_refused_or_read_back_as_printed(fragments in vec(select(&FRAGMENTS[..]), 0..6)) {
        for text in ["", "1.2.3.4/", "::ffff:1.2.3.4/", "80"].map(|start| format!("{start}{}", fragments.concat())) {
            if let Ok(ip) = parse_address(&text) {
                assert_eq!(ip.to_string().parse(), Ok(ip.to_canonical()));
            }
            if let Ok(net) = parse_cidr(&text) {
                assert_eq!(parse_cidr(&net.to_string()).ok(), Some(net.trunc()));
            }
            if let Ok(set) = text.parse::<PortSet>() {
                assert_eq!(set.to_string().parse().ok(), Some(set));
            }
            _ = text.parse::<Ports>();
        }
    }

    #[test]
    fn no_mutation_makes_the_reader_panic(
        seed in select(&SEEDS[..]),
        edits in vec((any::<Index>(), select(&SPLICES[..])), 1..4),
        purpose in select(&[Purpose::Enforcement, Purpose::Analysis][..]),
    ) {
        let text = std::fs::read_to_string(repo_root().join(seed)).unwrap();
        // Whole words are replaced, so that most mutations get past the YAML parser.
        let is_in_word = |c: char| c.is_alphanumeric() || "./-".contains(c);
        let mut pieces: Vec<_> = text.split_inclusive(|c| !is_in_word(c)).map(String::from).collect();
        for (position, splice) in edits {
            let piece = position.get_mut(&mut pieces);
            *piece = format!("{splice}{}", piece.trim_start_matches(is_in_word));
        }
        let text = pieces.concat();
        let mut reader = Reader::new(purpose, Some("other".into()));
        reader.read_text("f", &text);
        let read = reader.finish();
        for config in read.iter().flat_map(|snapshot| &snapshot.network_configs) {
            _ = config.pool_config(None, PoolConfigRules { windows: true, ipv6_prefix_clamp: 120 });
        }
        let diagnostics = read.map_or_else(|error| error.diagnostics, |snapshot| snapshot.warnings);
        let lines = text.matches(['\n', '\r']).count() as u64 + 2;
        assert!(diagnostics.iter().all(|diagnostic| diagnostic.location.file.is_some() && diagnostic.location.line.unwrap_or(0) <= lines));
    }
}
