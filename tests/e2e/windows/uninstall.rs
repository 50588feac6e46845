//! `fairlead uninstall`

use fairlead_testkit::hns::{Effect, Fault, Verb, error, presets};

use super::bed::Bed;
use super::lifecycle::state_file;
use super::modes::OPEN;
use super::objects::*;

super::on_manifests!(uninstall_takes_only_our_acls_and_finishes_on_a_second_run);

fn uninstall_takes_only_our_acls_and_finishes_on_a_second_run(mut bed: Bed) {
    let (web, bare) = (bed.run_pod("web", &[WEB]), bed.hns.attach(&[DB], presets::bare()));
    bed.apply([pod("db", &[DB]), for_all(allow_http("any"))]);
    bed.start();
    bed.agent().wait_ready();
    web.wait_for(&HTTP_ONLY);
    bare.wait_for(&HTTP_ONLY);
    let uninstall = |bed: &Bed| {
        let output = bed
            .fairlead()
            .args(bed.spec.uninstall_arguments())
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (code, said) = uninstall(&bed);
    assert!(code == 2 && said.contains("stop it first"), "{said}");
    bed.stop();
    web.assert(&HTTP_ONLY);

    let npms = [presets::aks(), presets::npm_rules(NODE_IP)].concat();
    let of_npm = bed.hns.attach(&["198.18.1.9"], npms.clone());
    bed.hns.set_faults([Fault::on(
        Verb::Modify,
        &web.id,
        Effect::Fail(error::PORT_NOT_FOUND),
    )]);
    let (code, said) = uninstall(&bed);
    assert!(
        code == 2 && said.to_lowercase().contains(&web.id.to_lowercase()),
        "{said}"
    );
    assert!(state_file(&bed).exists());
    bare.assert(&OPEN);

    let staying = bed.spec.start_uninstaller();
    staying.wait_for_log(&["cannot uninstall yet", &web.id.to_lowercase()]);
    assert!(!staying.is_ready());
    bed.hns.set_faults([]);
    staying.wait_ready();
    let (code, said) = uninstall(&bed);
    assert!(
        code == 0 && said.contains("fallback, which goes with its pod (endpoints: 1)"),
        "{said}"
    );
    assert_eq!((web.policies(), of_npm.policies()), (presets::aks(), npms));
    assert_eq!((bare.writes().len(), of_npm.writes().len()), (2, 0));
    assert!(!bed.spec.state_dir().exists());
}
