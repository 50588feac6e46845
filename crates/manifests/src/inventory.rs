//! Decodes workloads, Services and webhooks, and the parts of other objects that only analysis needs.

use fairlead_k8s::decode::field::Field;
use fairlead_k8s::decode::policy::port_number;
use fairlead_model::address::parse_address;
use fairlead_model::inventory::{PortRef, Service, ServicePort, Webhook, Workload, WorkloadName};
use fairlead_model::labels::Requirement;
use fairlead_model::pod::Pod;
use fairlead_model::ports::Protocol;
use fairlead_model::{FieldError, ObjectName, Uid};
use serde_json::Value;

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

pub(crate) fn workload(value: &Value, kind: &str) -> Result<Workload, FieldError> {
    let object = Field::root(value);
    let name = fairlead_k8s::decode::name_of(&object)?;
    let spec = object.get("spec")?;
    let template = template(value, kind)?;
    if template.is_absent() {
        return Err(template.error("is missing"));
    }
    let pod = fairlead_k8s::decode::pod::from_template(&template, &name)?;
    // Controllers add these labels, and policies select by them.
    let labelled = |pod_name: &str, added: &[(&str, &str)]| Pod {
        uid: Uid::new(&format!("{kind}/{}/{pod_name}", name.namespace)),
        name: ObjectName::new(&name.namespace, pod_name),
        labels: pod.labels.iter().chain(added.iter().copied()).collect(),
        ..pod.clone()
    };
    let templates = match kind {
        "Job" => vec![labelled(
            &name.name,
            &[
                ("job-name", &name.name),
                ("batch.kubernetes.io/job-name", &name.name),
            ],
        )],
        "StatefulSet" => (0..spec
            .get("replicas")?
            .integer()?
            .unwrap_or(1)
            .clamp(1, MAX_ORDINALS))
            .map(|ordinal| (format!("{}-{ordinal}", name.name), ordinal.to_string()))
            .map(|(pod, index)| {
                labelled(
                    &pod,
                    &[
                        ("statefulset.kubernetes.io/pod-name", &pod),
                        ("apps.kubernetes.io/pod-index", &index),
                    ],
                )
            })
            .collect(),
        _ => vec![labelled(&name.name, &[])],
    };
    Ok(Workload {
        controller: controller(value, &name),
        on_windows: asks_for_windows(template.value()),
        name: WorkloadName {
            name,
            kind: kind.into(),
        },
        templates,
        replaces_its_pods: false,
    })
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

pub(crate) fn service(object: &Value) -> Result<Service, FieldError> {
    let object = Field::root(object);
    let spec = object.get("spec")?;
    let labels = spec.get("selector")?.entries()?;
    let requirements = labels
        .iter()
        .map(|(key, value)| Ok(Requirement::equals(key, value.text()?.unwrap_or_default())));
    let selector = requirements.collect::<Result<_, FieldError>>()?;
    let addresses = spec
        .get("clusterIPs")?
        .items()?
        .into_iter()
        .chain([spec.get("clusterIP")?]);
    Ok(Service {
        name: fairlead_k8s::decode::name_of(&object)?,
        selector: (!labels.is_empty()).then_some(selector),
        // A headless Service has "None" here.
        addresses: addresses
            .filter_map(|address| address.parse(parse_address).ok())
            .collect(),
        ports: spec
            .get("ports")?
            .items()?
            .iter()
            .map(service_port)
            .collect::<Result<_, _>>()?,
    })
}

fn service_port(entry: &Field<'_>) -> Result<ServicePort, FieldError> {
    let port = entry.get("port")?;
    let protocol = entry.get("protocol")?;
    let target = entry.get("targetPort")?;
    let number = port_number(&port)?.ok_or_else(|| port.error("is missing"))?;
    Ok(ServicePort {
        name: entry.get("name")?.text()?.map(Into::into),
        protocol: if protocol.is_absent() {
            Protocol::Tcp
        } else {
            protocol.parse(str::parse)?
        },
        number,
        target: match target.value().as_str() {
            Some(name) if !name.is_empty() => PortRef::Name(name.into()),
            // Go clients write an unset target as 0 or "".
            _ if target.value().is_string() || *target.value() == 0 => PortRef::Number(number),
            _ => PortRef::Number(port_number(&target)?.unwrap_or(number)),
        },
    })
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
