//! The kinds of object that are read.

/// Decides which kinds are read. An error in an object of any other kind is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Enforcement,
    /// Analysis also reads workloads, Services and webhooks.
    Analysis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Category {
    Namespace,
    Policy,
    ClusterPolicy,
    Node,
    NetworkConfig,
    SubnetState,
    Pod,
    Workload,
    Service,
    EndpointSlice,
    Endpoints,
    Webhooks,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kind {
    pub category: Category,
    pub name: &'static str,
    pub api_version: &'static str,
}

const fn kind(category: Category, name: &'static str, api_version: &'static str) -> Kind {
    Kind {
        category,
        name,
        api_version,
    }
}

pub(crate) const KINDS: [Kind; 19] = [
    Kind::NAMESPACE,
    kind(Category::Policy, "NetworkPolicy", "networking.k8s.io/v1"),
    Kind::CLUSTER_POLICY,
    kind(Category::Pod, "Pod", "v1"),
    kind(Category::Node, "Node", "v1"),
    kind(
        Category::NetworkConfig,
        "NodeNetworkConfig",
        "acn.azure.com/v1alpha",
    ),
    kind(
        Category::SubnetState,
        "ClusterSubnetState",
        "acn.azure.com/v1alpha1",
    ),
    kind(Category::Workload, "Deployment", "apps/v1"),
    kind(Category::Workload, "StatefulSet", "apps/v1"),
    kind(Category::Workload, "DaemonSet", "apps/v1"),
    kind(Category::Workload, "ReplicaSet", "apps/v1"),
    kind(Category::Workload, "Job", "batch/v1"),
    kind(Category::Workload, "CronJob", "batch/v1"),
    kind(Category::Workload, "ReplicationController", "v1"),
    kind(Category::Service, "Service", "v1"),
    kind(Category::EndpointSlice, "EndpointSlice", "discovery.k8s.io/v1"),
    kind(Category::Endpoints, "Endpoints", "v1"),
    kind(
        Category::Webhooks,
        "ValidatingWebhookConfiguration",
        "admissionregistration.k8s.io/v1",
    ),
    kind(
        Category::Webhooks,
        "MutatingWebhookConfiguration",
        "admissionregistration.k8s.io/v1",
    ),
];

impl Kind {
    pub const NAMESPACE: Self = kind(Category::Namespace, "Namespace", "v1");
    pub const CLUSTER_POLICY: Self = kind(
        Category::ClusterPolicy,
        "ClusterNetworkPolicy",
        "policy.networking.k8s.io/v1alpha2",
    );
    /// Stands for any other kind that has a pod template.
    pub const CUSTOM_WORKLOAD: Self = kind(Category::Workload, "", "");

    /// A misspelt kind is found too, since it would otherwise be skipped as some other kind.
    pub fn find_similar(written: &str, purpose: Purpose) -> Option<Self> {
        let is_similar = |kind: &Self| {
            // A policy that is skipped leaves its pods open.
            (kind.is_policy() && strsim::damerau_levenshtein(kind.name, written) <= 2)
                || [kind.name, &kind.plural()]
                    .iter()
                    .any(|form| form.eq_ignore_ascii_case(written.trim()))
        };
        KINDS
            .into_iter()
            .filter(|kind| kind.is_needed_for(purpose))
            .find(is_similar)
    }

    pub fn is_policy(self) -> bool {
        matches!(self.category, Category::Policy | Category::ClusterPolicy)
    }

    pub fn is_needed_for(self, purpose: Purpose) -> bool {
        match self.category {
            Category::Namespace
            | Category::Policy
            | Category::ClusterPolicy
            | Category::Node
            | Category::Pod => true,
            Category::NetworkConfig | Category::SubnetState => purpose == Purpose::Enforcement,
            Category::Workload
            | Category::Service
            | Category::EndpointSlice
            | Category::Endpoints
            | Category::Webhooks => purpose == Purpose::Analysis,
        }
    }

    /// Without the objects of such a kind, any verdict could be wrong.
    pub fn affects_verdicts(self) -> bool {
        matches!(
            self.category,
            Category::Namespace | Category::Policy | Category::Pod
        )
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(
            self.category,
            Category::Namespace | Category::ClusterPolicy | Category::Node | Category::Webhooks
        )
    }

    pub fn plural(self) -> String {
        let name = self.name.to_lowercase();
        name.strip_suffix('y')
            .map_or_else(|| format!("{name}s"), |stem| format!("{stem}ies"))
    }

    /// Other projects have kinds of the same names. A Kubernetes group that is wrong is a mistake.
    pub fn is_other_api_group(self, api_version: &str) -> bool {
        let group = |api_version| str::split(api_version, '/').next().unwrap_or_default();
        let found = group(api_version);
        found != group(self.api_version) && found.contains('.') && !found.ends_with(".k8s.io")
    }
}
