//! `fairlead uninstall` removes our ACLs and no others.

use fairlead_testkit::hns::{Effect, Fault, Verb, error, presets};

use super::fixture::Fixture;
use super::lifecycle::state_file;
use super::modes::OPEN;
use super::objects::*;

super::on_manifests!(uninstall_takes_only_our_acls_and_finishes_on_a_second_run);

fn uninstall_takes_only_our_acls_and_finishes_on_a_second_run(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    let bare = fixture.hns.attach(&[DB], presets::bare());
    fixture.apply([pod("db", &[DB]), for_all(allow_http("any"))]);
    fixture.start();
    fixture.agent().wait_ready();
    web.wait_for(&HTTP_ONLY);
    bare.wait_for(&HTTP_ONLY);
    let uninstall = |fixture: &Fixture| {
        let output = fixture
            .fairlead()
            .args(fixture.spec.uninstall_arguments())
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (code, said) = uninstall(&fixture);
    assert!(code == 2 && said.contains("stop it first"), "{said}");
    fixture.stop();
    web.assert(&HTTP_ONLY);

    let npms = [presets::aks(), presets::npm_rules(NODE_IP)].concat();
    let of_npm = fixture.hns.attach(&["198.18.1.9"], npms.clone());
    fixture.hns.set_faults([Fault::on(
        Verb::Modify,
        &web.id,
        Effect::Fail(error::PORT_NOT_FOUND),
    )]);
    let (code, said) = uninstall(&fixture);
    assert!(
        code == 2 && said.to_lowercase().contains(&web.id.to_lowercase()),
        "{said}"
    );
    assert!(state_file(&fixture).exists());
    bare.assert(&OPEN);

    let staying = fixture.spec.start_uninstaller();
    staying.wait_for_log(&["cannot uninstall yet", &web.id.to_lowercase()]);
    assert!(!staying.is_ready());
    fixture.hns.set_faults([]);
    staying.wait_ready();
    let (code, said) = uninstall(&fixture);
    assert!(
        code == 0 && said.contains("fallback, which goes with its pod (endpoints: 1)"),
        "{said}"
    );
    assert_eq!((web.policies(), of_npm.policies()), (presets::aks(), npms));
    assert_eq!((bare.writes().len(), of_npm.writes().len()), (2, 0));
    assert!(!fixture.spec.state_dir().exists());
}
