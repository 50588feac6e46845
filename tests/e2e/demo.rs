//! `make demo`, and so also the manifests in `examples/`.

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{Netns, repo_root, require, tool};

#[test]
fn the_demo_shows_each_role_on_the_examples() {
    require!(Iptables::new(&require!(Netns::new("probe")), "nft"));
    require!(tool("nft"));
    let mut shown = Vec::new();
    let outcome = fairlead_demo::show(
        env!("CARGO_BIN_EXE_fairlead").as_ref(),
        &repo_root().join("examples"),
        &mut shown,
    );
    let shown = String::from_utf8(shown).unwrap();
    println!("{shown}");
    outcome.unwrap();

    let expected: [&[&str]; 23] = [
        &["198.18.0.13 : jump in_"],
        &["api       db        5432   connects   connects"],
        &["frontend  db        5432   connects   dropped"],
        &["name: allow-db"],
        &["api       db        5432   recorded   connects"],
        &["frontend  db        5432   new        dropped"],
        &["shop/frontend", "shop/db", "denied", "shop/default-deny"],
        &["api.example.com   connects   dropped             connects"],
        &["www.example.org   connects   dropped             dropped"],
        &["denied by", "saas-allow-list"],
        &["overrides", "shop/allow-all"],
        &["production/web-0"],
        &["Allow", "In", "192.168.0.0/16", "80"],
        &["Block", "In"],
        &["udp/53", "arrives from 198.18.0.4"],
        &["-A POSTROUTING -j SWIFT-POSTROUTING"],
        &[
            "-A SWIFT-POSTROUTING -s 198.18.0.0/16",
            "--to-source 198.51.100.4",
        ],
        &["udp/53", "arrives from 198.51.100.4"],
        &["-F SWIFT-POSTROUTING"],
        &["fairlead_snat_drift_repairs_total 1"],
        &[r#""IPAddress":"198.18.0.6""#],
        &["198.18.0.6 : jump in_"],
        &["releaseipconfigs"],
    ];
    let mut lines = shown.lines();
    for words in expected {
        assert!(
            lines.any(|line| words.iter().all(|word| line.contains(word))),
            "no later line has {words:?}"
        );
    }
}
