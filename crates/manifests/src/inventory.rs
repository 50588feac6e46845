//! Decodes workloads and webhooks, and the parts of other objects that only analysis needs.

use fairlead_k8s::decode::field::Field;
use fairlead_k8s::decode::policy::port_number;
use fairlead_model::inventory::{Webhook, Workload, WorkloadName};
use fairlead_model::pod::Pod;
use fairlead_model::{FieldError, ObjectName, Uid};
use serde_json::Value;

pub(crate) const KNATIVE_SERVICE: &str = "Service.serving.knative.dev";
const OS_LABEL: &str = "kubernetes.io/os";
const WEBHOOK_PORT: u16 = 443;
/// A policy may single out one pod of a StatefulSet, but hardly one past these.
const MAX_ORDINALS: i64 = 16;

pub(crate) fn template<'a>(workload: &'a Value, kind: &str) -> Result<Field<'a>, FieldError> {
    let spec = Field::root(workload).get("spec")?;
    if kind == "CronJob" {
        spec.get("jobTemplate")?.get("spec")?
    } else {
        spec
    }
    .get("template")
}

pub(crate) fn workload(value: &Value, kind: &str, templates: &[Field<'_>]) -> Result<Workload, FieldError> {
    let object = Field::root(value);
    let name = fairlead_k8s::decode::name_of(&object)?;
    let mut pods = Vec::new();
    for (index, template) in templates.iter().enumerate() {
        if template.is_absent() {
            return Err(template.error("is missing"));
        }
        let pod_name = match templates.len() {
            1 => name.clone(),
            _ => ObjectName::new(&name.namespace, &format!("{}-{index}", name.name)),
        };
        let pod = fairlead_k8s::decode::pod::from_template(template, &pod_name)?;
        pods.extend(with_added_labels(&pod, kind, &name.name, &object.get("spec")?)?);
    }
    Ok(Workload {
        controller: controller(value, &name),
        on_windows: templates
            .iter()
            .any(|template| asks_for_windows(template.value())),
        name: WorkloadName {
            name,
            kind: kind.into(),
        },
        templates: pods,
        replaces_its_pods: false,
    })
}

/// Returns the pods that one template gives, with the labels that controllers add and policies select by.
fn with_added_labels(pod: &Pod, kind: &str, name: &str, spec: &Field<'_>) -> Result<Vec<Pod>, FieldError> {
    let labelled = |pod_name: &str, added: &[(&str, &str)]| Pod {
        labels: pod.labels.iter().chain(added.iter().copied()).collect(),
        ..renamed(pod, kind, pod_name)
    };
    let added: &[_] = match kind {
        "StatefulSet" => {
            let first = spec.get("ordinals")?.get("start")?.integer()?.unwrap_or(0);
            let count = spec
                .get("replicas")?
                .integer()?
                .unwrap_or(1)
                .clamp(1, MAX_ORDINALS);
            let replica = |ordinal: i64| {
                let pod_name = format!("{}-{ordinal}", pod.name.name);
                let index = ordinal.to_string();
                let added = [
                    ("statefulset.kubernetes.io/pod-name", &*pod_name),
                    ("apps.kubernetes.io/pod-index", &*index),
                ];
                labelled(&pod_name, &added)
            };
            return Ok((first..first.saturating_add(count)).map(replica).collect());
        }
        "Job" => &[("job-name", name), ("batch.kubernetes.io/job-name", name)],
        "DeploymentConfig" => &[("deploymentconfig", name)],
        "VirtualMachine" | "VirtualMachineInstance" => {
            &[("kubevirt.io", "virt-launcher"), ("vm.kubevirt.io/name", name)]
        }
        KNATIVE_SERVICE => &[
            ("serving.knative.dev/service", name),
            ("serving.knative.dev/configuration", name),
        ],
        _ => &[],
    };
    Ok(vec![labelled(&pod.name.name, added)])
}

/// Returns a template's pod as a workload of this kind would name it.
pub(crate) fn renamed(pod: &Pod, kind: &str, name: &str) -> Pod {
    Pod {
        uid: Uid::new(&format!("{kind}/{}/{name}", pod.name.namespace)),
        name: ObjectName::new(&pod.name.namespace, name),
        ..pod.clone()
    }
}

/// A static pod is owned by its Node, which is no workload.
pub(crate) fn controller(object: &Value, name: &ObjectName) -> Option<WorkloadName> {
    let mut owners = object["metadata"]["ownerReferences"].as_array()?.iter();
    let owner = owners.find(|owner| owner["controller"] == true && owner["kind"] != "Node")?;
    let kind = owner["kind"].as_str().unwrap_or(WorkloadName::POD);
    Some(WorkloadName {
        name: ObjectName::new(&name.namespace, owner["name"].as_str()?),
        kind: kind.into(),
    })
}

pub(crate) fn asks_for_windows(pod: &Value) -> bool {
    pod["spec"]["os"]["name"] == "windows" || pod["spec"]["nodeSelector"][OS_LABEL] == "windows"
}

pub(crate) fn is_windows_node(node: &Value) -> bool {
    node["metadata"]["labels"][OS_LABEL] == "windows"
}

pub(crate) fn webhooks(object: &Value) -> Result<Vec<Webhook>, FieldError> {
    let mut webhooks = Vec::new();
    for webhook in Field::root(object).get("webhooks")?.items()? {
        let service = webhook.get("clientConfig")?.get("service")?;
        if let (Some(namespace), Some(name)) =
            (service.get("namespace")?.text()?, service.get("name")?.text()?)
        {
            webhooks.push(Webhook {
                name: webhook.get("name")?.text()?.unwrap_or_default().into(),
                service: ObjectName::new(namespace, name),
                port: port_number(&service.get("port")?)?.unwrap_or(WEBHOOK_PORT),
            });
        }
    }
    Ok(webhooks)
}
