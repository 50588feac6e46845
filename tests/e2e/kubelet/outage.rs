//! What kubelet makes of the CNI plugin while the agent is down.

use fairlead_testkit::kubelet::pod;
use fairlead_testkit::{TIMEOUT, wait_until};

use super::{Bed, EXEMPT_NAMESPACE};

pub fn without_the_agent_only_exempt_pods_start(bed: &mut Bed) {
    bed.node.create_namespace(EXEMPT_NAMESPACE);
    bed.agent.kill();
    let [held, exempt] = ["default", EXEMPT_NAMESPACE].map(|namespace| {
        bed.node
            .api()
            .apply(&pod(&format!("{namespace}/newcomer"), "newcomer", "sleep 3600"))
    });

    bed.node.wait_ready(&exempt);
    wait_until("kubelet to report the plugin's refusal", TIMEOUT, || {
        let refusals = bed.node.events(&held, "FailedCreatePodSandBox");
        refusals
            .iter()
            .any(|message| message.contains(r#"plugin type="fairlead""#))
    });
    assert_eq!(bed.phase(&held).as_deref(), Some("Pending"));
    assert_eq!(bed.node.events(&held, "Started"), [""; 0]);

    bed.agent = bed.node.start_agent(&bed.spec);
    bed.node.wait_ready(&held);
    wait_until("kubelet to report the start", TIMEOUT, || {
        !bed.node.events(&held, "Started").is_empty()
    });
}
