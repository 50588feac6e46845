//! Logs denied packets by the names of their pods.

use fairlead_dataplane::Denial;
use fairlead_model::mode::Mode;
use fairlead_model::plan::NodePlan;
use fairlead_model::policy::Direction;
use fairlead_policy_engine::Index;

const MAX_POLICIES_LOGGED: usize = 10;

pub(super) fn log(denial: &Denial, index: &Index, plan: &NodePlan) {
    let Denial {
        direction,
        mode,
        source,
        destination,
        port,
    } = denial;
    let own = if *direction == Direction::Ingress {
        destination
    } else {
        source
    };
    let pod = plan.endpoints.values().find(|pod| pod.addresses.contains(own));
    let policies = pod
        .into_iter()
        .flat_map(|pod| &pod.profile[*direction].tiers)
        .flat_map(|tier| &tier.policies);
    let policies = policies
        .take(MAX_POLICIES_LOGGED)
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",");
    let [source_pod, destination_pod] =
        [source, destination].map(|ip| index.pod_at(*ip).map(|pod| pod.name.to_string()));
    let message = if *mode == Mode::Audit {
        "would deny"
    } else {
        "denied"
    };
    tracing::info!(
        direction = direction.name(),
        %source,
        source_pod,
        %destination,
        destination_pod,
        port,
        policies,
        "{message}"
    );
}
