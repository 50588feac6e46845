//! The kinds of object that are read.

/// A fault in a kind that the purpose does not need is none of our business.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Enforcement,
    /// Workloads, Services and webhooks too.
    Questions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Namespace,
    Policy,
    Node,
    NetworkConfig,
    SubnetState,
    Pod,
    Workload,
    Service,
    Webhooks,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kind {
    pub shape: Shape,
    pub name: &'static str,
    pub api_version: &'static str,
}

const fn kind(shape: Shape, name: &'static str, api_version: &'static str) -> Kind {
    Kind {
        shape,
        name,
        api_version,
    }
}

pub(crate) const KINDS: [Kind; 16] = [
    kind(Shape::Namespace, "Namespace", "v1"),
    kind(Shape::Policy, "NetworkPolicy", "networking.k8s.io/v1"),
    kind(Shape::Pod, "Pod", "v1"),
    kind(Shape::Node, "Node", "v1"),
    kind(Shape::NetworkConfig, "NodeNetworkConfig", "acn.azure.com/v1alpha"),
    kind(Shape::SubnetState, "ClusterSubnetState", "acn.azure.com/v1alpha1"),
    kind(Shape::Workload, "Deployment", "apps/v1"),
    kind(Shape::Workload, "StatefulSet", "apps/v1"),
    kind(Shape::Workload, "DaemonSet", "apps/v1"),
    kind(Shape::Workload, "ReplicaSet", "apps/v1"),
    kind(Shape::Workload, "Job", "batch/v1"),
    kind(Shape::Workload, "CronJob", "batch/v1"),
    kind(Shape::Workload, "ReplicationController", "v1"),
    kind(Shape::Service, "Service", "v1"),
    kind(
        Shape::Webhooks,
        "ValidatingWebhookConfiguration",
        "admissionregistration.k8s.io/v1",
    ),
    kind(
        Shape::Webhooks,
        "MutatingWebhookConfiguration",
        "admissionregistration.k8s.io/v1",
    ),
];

impl Kind {
    /// A misspelt kind is found too, since it would otherwise be skipped as some other kind.
    pub fn resembling(written: &str, purpose: Purpose) -> Option<Self> {
        let resembles = |kind: &Self| {
            // A policy that is skipped leaves its pods open.
            (kind.shape == Shape::Policy && strsim::damerau_levenshtein(kind.name, written) <= 2)
                || [kind.name, &kind.plural()]
                    .iter()
                    .any(|form| form.eq_ignore_ascii_case(written.trim()))
        };
        KINDS
            .into_iter()
            .filter(|kind| kind.serves(purpose))
            .find(resembles)
    }

    pub fn serves(self, purpose: Purpose) -> bool {
        match self.shape {
            Shape::Namespace | Shape::Policy | Shape::Node | Shape::Pod => true,
            Shape::NetworkConfig | Shape::SubnetState => purpose == Purpose::Enforcement,
            Shape::Workload | Shape::Service | Shape::Webhooks => purpose == Purpose::Questions,
        }
    }

    /// Without it, every verdict could be wrong.
    pub fn decides_verdicts(self) -> bool {
        matches!(self.shape, Shape::Namespace | Shape::Policy | Shape::Pod)
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(self.shape, Shape::Namespace | Shape::Node | Shape::Webhooks)
    }

    pub fn plural(self) -> String {
        let name = self.name.to_lowercase();
        name.strip_suffix('y')
            .map_or_else(|| format!("{name}s"), |stem| format!("{stem}ies"))
    }

    /// Other projects have kinds of the same names. A Kubernetes group that is wrong is a mistake.
    pub fn is_namesake_in(self, api_version: &str) -> bool {
        let group = |api_version| str::split(api_version, '/').next().unwrap_or_default();
        let found = group(api_version);
        found != group(self.api_version) && found.contains('.') && !found.ends_with(".k8s.io")
    }
}
