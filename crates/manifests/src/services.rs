//! Decodes what a node translates: Services, their endpoints, and host ports.

use std::net::IpAddr;

use fairlead_k8s::decode::field::Field;
use fairlead_k8s::decode::name_of;
use fairlead_k8s::decode::policy::port_number;
use fairlead_model::address::parse_address;
use fairlead_model::inventory::{EndpointSlice, HostPort, PortRef, Service, ServicePort};
use fairlead_model::labels::Requirement;
use fairlead_model::ports::Protocol;
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
const SLICE_CONTROLLER: &str = "endpointslice-controller.k8s.io";

pub(crate) fn service(object: &Value) -> Result<Service, FieldError> {
    let root = Field::root(object);
    let labels = root.get("spec")?.get("selector")?.entries()?;
    let requirements = labels
        .iter()
        .map(|(key, value)| Ok(Requirement::equals(key, value.text()?.unwrap_or_default())));
    let selector = requirements.collect::<Result<_, FieldError>>()?;
    let ports = root.get("spec")?.get("ports")?.items()?;
    let spec = &object["spec"];
    let cluster_ips = || items(&spec["clusterIPs"]).chain([&spec["clusterIP"]]);
    let of_load_balancer = items(&object["status"]["loadBalancer"]["ingress"]).map(|ingress| &ingress["ip"]);
    let external = items(&spec["externalIPs"])
        .chain(of_load_balancer)
        .chain([&spec["loadBalancerIP"]]);
    Ok(Service {
        name: name_of(&root)?,
        selector: (!labels.is_empty()).then_some(selector),
        addresses: cluster_ips().filter_map(address).collect(),
        external_addresses: external.filter_map(address).collect(),
        ports: ports.iter().map(service_port).collect::<Result<_, _>>()?,
        is_headless: cluster_ips().any(|address| address == "None"),
        external_name: (spec["externalName"].as_str())
            .filter(|_| spec["type"] == "ExternalName")
            .map(Into::into),
        has_external_type: spec["type"] == "NodePort" || spec["type"] == "LoadBalancer",
        is_externally_local: spec["externalTrafficPolicy"] == "Local",
        is_internally_local: spec["internalTrafficPolicy"] == "Local",
    })
}

fn service_port(entry: &Field<'_>) -> Result<ServicePort, FieldError> {
    let port = entry.get("port")?;
    let target = entry.get("targetPort")?;
    let number = port_number(&port)?.ok_or_else(|| port.error("is missing"))?;
    Ok(ServicePort {
        name: port_name(entry)?,
        protocol: protocol(entry)?,
        number,
        target: match target.value().as_str() {
            Some(name) if !name.is_empty() => PortRef::Name(name.into()),
            // Go clients write an unset target as 0 or "".
            _ if target.value().is_string() || *target.value() == 0 => PortRef::Number(number),
            _ => PortRef::Number(port_number(&target)?.unwrap_or(number)),
        },
        node_port: optional_port(&entry.value()["nodePort"]),
    })
}

/// A slice that names no Service gives nothing.
pub(crate) fn endpoint_slice(object: &Value) -> Result<Vec<EndpointSlice>, FieldError> {
    let root = Field::root(object);
    let labels = &object["metadata"]["labels"];
    let Some(service) = labels[SERVICE_LABEL].as_str() else {
        return Ok(Vec::new());
    };
    // kube-proxy uses only an endpoint's first address.
    let ready = items(&object["endpoints"]).filter(|endpoint| endpoint["conditions"]["ready"] != false);
    Ok(vec![EndpointSlice {
        service: ObjectName::new(&name_of(&root)?.namespace, service),
        follows_selector: labels[MANAGER_LABEL] == SLICE_CONTROLLER,
        addresses: ready
            .filter_map(|endpoint| address(&endpoint["addresses"][0]))
            .collect(),
        ports: endpoint_ports(&root)?,
    }])
}

pub(crate) fn endpoints(object: &Value) -> Result<Vec<EndpointSlice>, FieldError> {
    let root = Field::root(object);
    let slice = |subset: &Field<'_>| {
        Ok(EndpointSlice {
            service: name_of(&root)?,
            follows_selector: true,
            addresses: items(&subset.value()["addresses"])
                .filter_map(|entry| address(&entry["ip"]))
                .collect(),
            ports: endpoint_ports(subset)?,
        })
    };
    root.get("subsets")?.items()?.iter().map(slice).collect()
}

fn endpoint_ports(parent: &Field<'_>) -> Result<Vec<(Option<String>, Protocol, u16)>, FieldError> {
    let mut ports = Vec::new();
    for entry in parent.get("ports")?.items()? {
        if let Some(number) = optional_port(&entry.value()["port"]) {
            ports.push((port_name(&entry)?, protocol(&entry)?, number));
        }
    }
    Ok(ports)
}

/// The kubelet maps no port of an init container.
pub(crate) fn host_ports(pod: &Value) -> Vec<HostPort> {
    let ports = items(&pod["spec"]["containers"]).flat_map(|container| items(&container["ports"]));
    let host_port = |port: &Value| {
        Some(HostPort {
            number: optional_port(&port["hostPort"])?,
            container_port: optional_port(&port["containerPort"])?,
            protocol: protocol(&Field::root(port)).ok()?,
            address: address(&port["hostIP"]).filter(|address| !address.is_unspecified()),
        })
    };
    ports.filter_map(host_port).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn address(text: &Value) -> Option<IpAddr> {
    parse_address(text.as_str()?).ok()
}

fn optional_port(number: &Value) -> Option<u16> {
    u16::try_from(number.as_u64()?).ok().filter(|number| *number > 0)
}

fn port_name(entry: &Field<'_>) -> Result<Option<String>, FieldError> {
    let name = entry.get("name")?.text()?;
    Ok(name.filter(|name| !name.is_empty()).map(Into::into))
}

fn protocol(entry: &Field<'_>) -> Result<Protocol, FieldError> {
    let protocol = entry.get("protocol")?;
    if protocol.is_absent() {
        return Ok(Protocol::Tcp);
    }
    protocol.parse(str::parse)
}
