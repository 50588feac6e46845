//! The binary as a plugin of the real kubectl.

use std::os::unix::fs::symlink;
use std::{env, fs};

use fairlead_testkit::{ApiServer, Netns, repo_root, require, tool};

use super::{FAIRLEAD, Outcome};

#[test]
fn kubectl_runs_and_completes_it_as_a_plugin() {
    require!(tool("kubectl"));
    let netns = require!(Netns::new("plugin"));
    let api = require!(ApiServer::start(&netns));
    for file in ["cluster.yaml", "shop/app.yaml", "shop/policies.yaml"] {
        api.apply_yaml(&fs::read_to_string(repo_root().join("examples").join(file)).unwrap());
    }
    let bin = tempfile::tempdir().unwrap();
    for name in ["kubectl-fairlead", "kubectl_complete-fairlead"] {
        symlink(FAIRLEAD, bin.path().join(name)).unwrap();
    }
    let path = format!("{}:{}", bin.path().display(), env::var("PATH").unwrap());
    let kubectl = |arguments: &str| {
        let mut command = netns.command("kubectl");
        command
            .env("PATH", &path)
            .env("HOME", netns.dir())
            .env("KUBECONFIG", api.kubeconfig());
        Outcome::of(command, arguments, b"")
    };

    let help = kubectl("fairlead check --help").out;
    assert!(help.contains("Usage: kubectl fairlead check"), "{help}");
    assert!(help.contains("  kubectl fairlead check -f deploy/"), "{help}");

    let context = kubectl("config current-context").out;
    let context = context.trim();
    for arguments in [
        format!("fairlead check --context {context} -n shop"),
        format!("fairlead --context={context} -n shop check"),
    ] {
        let outcome = kubectl(&arguments);
        assert!(outcome.out.contains("4 policies checked"), "{outcome:?}");
    }
    assert_eq!(kubectl("fairlead check --context absent").code, 2);

    // A cluster's findings have no file, and a whole namespace gets one.
    let open = kubectl("fairlead check -n production --unisolated=ingress --strict");
    assert_eq!(open.code, 1);
    let start = "cluster: warning[unisolated-ingress]: Namespace production: ";
    assert!(open.out.starts_with(start), "{open:?}");
    let annotate = kubectl("annotate namespace production fairlead/ignore-unisolated-ingress=Public");
    assert_eq!(annotate.code, 0);
    assert_eq!(
        kubectl("fairlead check -n production --unisolated=ingress --strict").code,
        0
    );

    for (typed, offered) in [
        ("ma", "matrix\n:4\n"),
        ("check --str", "--strict\n:4\n"),
        ("check -o s", "sarif\n:4\n"),
        ("check -f ", ":0\n"),
    ] {
        assert_eq!(kubectl(&format!("__complete fairlead {typed}")).out, offered);
    }
}
