//! Names a pod's workload from the pod alone, as the commands would from all of a cluster's objects.

use fairlead_model::ObjectName;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;

use crate::End;

/// Controllers give these labels values that differ between a workload's pods, revisions or runs.
const GENERATED_LABELS: [&str; 10] = [
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "controller-revision-hash",
    "controller-uid",
    "pod-template-generation",
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "statefulset.kubernetes.io/pod-name",
    "topology.kubernetes.io/zone",
];
/// These are stable for a Job, but not for a CronJob.
const JOB_NAME_LABELS: [&str; 2] = ["batch.kubernetes.io/job-name", "job-name"];
/// A ReplicaSet is named after its owner and the hash in that owner's label.
const HASH_LABELS: [(&str, &str); 2] = [
    ("pod-template-hash", "Deployment"),
    ("rollouts-pod-template-hash", "Rollout"),
];
/// A CronJob names each Job after the minute for which it was scheduled, counted from the Unix epoch. A date such as
/// 20261231 is too small to be one.
const SCHEDULED_MINUTES: std::ops::Range<u32> = 26_000_000..100_000_000;
/// A pod's owner chooses its labels and owner reference, and each saved flow repeats them.
const MAX_LABEL_BYTES: usize = 1024;
const MAX_LABELS: usize = 16;
const MAX_CONTROLLER_BYTES: usize = 320;

impl End {
    pub fn of_pod(pod: &Pod) -> Self {
        let (kind, name) = top_level_controller(pod);
        let is_generated =
            |key| GENERATED_LABELS.contains(&key) || (kind == "CronJob" && JOB_NAME_LABELS.contains(&key));
        let mut labels = Vec::from_iter(pod.labels.iter().filter(|(key, _)| !is_generated(*key)));
        labels.sort_by_key(|(key, _)| {
            !(matches!(*key, "app" | "k8s-app") || key.starts_with("app.kubernetes.io/"))
        });
        let mut bytes = 0;
        let labels = labels.into_iter().take(MAX_LABELS).take_while(|(key, value)| {
            bytes += key.len() + value.len();
            bytes <= MAX_LABEL_BYTES
        });
        Self::Workload {
            workload: ObjectName::new(&pod.name.namespace, name),
            kind: kind.into(),
            labels: labels.map(|(key, value)| (key.into(), value.into())).collect(),
        }
    }
}

fn top_level_controller(pod: &Pod) -> (&str, &str) {
    let controller = pod
        .controller
        .as_deref()
        .filter(|text| text.len() <= MAX_CONTROLLER_BYTES);
    let Some((kind, name)) = controller.and_then(|text| text.split_once('/')) else {
        return (WorkloadName::POD, &*pod.name.name);
    };
    let owner = name.rsplit_once('-').and_then(|(stem, suffix)| {
        let owner_kind = match kind {
            "ReplicaSet" => {
                HASH_LABELS
                    .iter()
                    .find(|(key, _)| pod.labels.get(key) == Some(suffix))?
                    .1
            }
            "Job" if SCHEDULED_MINUTES.contains(&suffix.parse::<u32>().ok()?) => "CronJob",
            _ => return None,
        };
        Some((owner_kind, stem))
    });
    owner.unwrap_or((kind, name))
}

#[cfg(test)]
mod tests {
    use fairlead_model::Uid;

    use super::*;

    #[test]
    fn a_pod_cannot_make_its_name_large() {
        let keys = Vec::from_iter((0..5000).map(|number| format!("a{number}")));
        let long = "v".repeat(63);
        for value in ["", &long] {
            let labels = keys
                .iter()
                .map(|key| (key.as_str(), value))
                .chain([("app", "web")]);
            let pod = Pod {
                controller: Some(format!("Job/{}", "n".repeat(100_000)).into()),
                ..Pod::planned(Uid::new("u"), ObjectName::new("shop", "p"), labels.collect())
            };
            let end = format!("{:?}", End::of_pod(&pod));
            assert!(
                end.len() < 2 * MAX_LABEL_BYTES && end.contains(r#""app": "web""#),
                "{end}"
            );
        }
    }

    #[test]
    fn a_pod_is_named_by_its_top_level_controller_with_its_stable_labels() {
        for (controller, label, expected) in [
            (None, ("tier", "x"), "Pod shop/p app,tier"),
            (
                Some("ReplicaSet/my-api-5d4"),
                ("pod-template-hash", "5d4"),
                "Deployment shop/my-api app",
            ),
            (
                Some("ReplicaSet/my-api"),
                ("tier", "x"),
                "ReplicaSet shop/my-api app,tier",
            ),
            (
                Some("Job/report-29979360"),
                ("job-name", "report-29979360"),
                "CronJob shop/report app",
            ),
            (
                Some("Job/load-20261231"),
                ("job-name", "load-20261231"),
                "Job shop/load-20261231 app,job-name",
            ),
            (
                Some("StatefulSet/db"),
                ("apps.kubernetes.io/pod-index", "0"),
                "StatefulSet shop/db app",
            ),
        ] {
            let labels = [("app", "a"), label].into_iter().collect();
            let pod = Pod {
                controller: controller.map(Into::into),
                ..Pod::planned(Uid::new("u"), ObjectName::new("shop", "p"), labels)
            };
            let End::Workload {
                workload,
                kind,
                labels,
            } = End::of_pod(&pod)
            else {
                panic!("{pod:?} is no workload");
            };
            let keys = Vec::from_iter(labels.into_keys()).join(",");
            assert_eq!(format!("{kind} {workload} {keys}"), expected);
        }
    }
}
