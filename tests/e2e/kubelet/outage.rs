//! What kubelet makes of the CNI plugin while the agent is down.

use fairlead_testkit::kubelet::pod;
use fairlead_testkit::{TIMEOUT, wait_until};

use super::{EXEMPT_NAMESPACE, Fixture};

pub fn without_the_agent_only_exempt_pods_start(fixture: &mut Fixture) {
    fixture.node.create_namespace(EXEMPT_NAMESPACE);
    fixture.agent.kill();
    let [held, exempt] = ["default", EXEMPT_NAMESPACE].map(|namespace| {
        fixture
            .node
            .api()
            .apply(&pod(&format!("{namespace}/newcomer"), "newcomer", "sleep 3600"))
    });

    fixture.node.wait_ready(&exempt);
    wait_until("kubelet to report the plugin's refusal", TIMEOUT, || {
        let refusals = fixture.node.events(&held, "FailedCreatePodSandBox");
        refusals
            .iter()
            .any(|message| message.contains(r#"plugin type="fairlead""#))
    });
    assert_eq!(fixture.phase(&held).as_deref(), Some("Pending"));
    assert_eq!(fixture.node.events(&held, "Started"), [""; 0]);

    fixture.agent = fixture.node.start_agent(&fixture.spec);
    fixture.node.wait_ready(&held);
    wait_until("kubelet to report the start", TIMEOUT, || {
        !fixture.node.events(&held, "Started").is_empty()
    });
}
