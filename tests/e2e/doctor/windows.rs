//! `fairlead.exe` under Wine, against the stand-in for `computenetwork.dll`.

use fairlead_testkit::hns::{DIR_VARIABLE, Effect, Fault, Hns, error};
use fairlead_testkit::{Netns, Wine, require};

use super::Doctor;

#[test]
fn hns_must_answer_and_the_checks_of_linux_are_skipped() {
    let netns = require!(Netns::new("doctor"));
    let wine = require!(Wine::new(&netns));
    let hns = Hns::new(&netns.dir().join("hns"));
    let report = |arguments| {
        let mut command = wine.fairlead();
        command.env(DIR_VARIABLE, hns.dir());
        Doctor::through(command, arguments).report()
    };
    hns.attach(&["198.18.0.5"], Vec::new());
    let healthy = report("");
    healthy.has("hns", "ok", "1 endpoint");
    for name in [
        "capability",
        "kernel",
        "conntrack",
        "iptables",
        "bridges",
        "cilium",
        "node-local-dns",
    ] {
        healthy.has(name, "skipped", "only for Linux");
    }

    healthy.has("direct-server-return", "skipped", "no load balancer");
    hns.run_kube_proxy(true);
    report("").has("direct-server-return", "ok", "keep their clients' addresses");
    hns.run_kube_proxy(false);
    report("").has("direct-server-return", "failure", "without direct server return");

    report("--roles ipam --ipam-pool pod-cidrs").has("survey", "ok", "hold: 1");

    hns.set_faults([Fault {
        verb: None,
        id: None,
        effect: Effect::Fail(error::RPC_UNAVAILABLE),
    }]);
    report("--roles ipam --ipam-pool pod-cidrs").has("survey", "failure", "0x800706BA");
    report("--roles policy,snat")
        .has("hns", "failure", "0x800706BA")
        .has("iptables", "failure", "only Linux");
}
