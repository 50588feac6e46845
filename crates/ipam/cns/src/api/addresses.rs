//! The request and release routes.

use std::net::IpAddr;

use fairlead_model::lease::{IpRequest, Lease, Sandbox};
use fairlead_model::pool_config::Subnet;
use fairlead_model::{FieldError, ObjectName};
use serde_json::{Value, json};

use super::reply::{Rejection, Reply};
use super::{ApiError, Assignment, Backend, Code, Options};
use crate::go::{self, Fields, Struct};
use crate::{MAX_ID_LEN, is_id};

/// The singular routes are older, and have room for one address.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Plural,
    Singular,
}

pub(super) async fn request(
    backend: &impl Backend,
    options: Options,
    form: Form,
    body: &[u8],
) -> Result<Reply, Rejection> {
    let (pod_ip_infos, error) = match assign(backend, options, form, go::parse(body)?).await {
        Ok(assignment) => (
            assignment
                .leases
                .iter()
                .map(|lease| pod_ip_info(lease, &assignment))
                .collect(),
            None,
        ),
        Err(error) => (Value::Null, Some(error)),
    };
    Ok(Reply::new(error, |status| match form {
        Form::Plural => json!({"podIPInfo": pod_ip_infos, "response": status}),
        Form::Singular => json!({"PodIpInfo": pod_ip_infos[0], "Response": status}),
    }))
}

/// A release ignores the orchestrator context, so that an address does not leak for lack of a pod's name.
pub(super) async fn release(
    backend: &impl Backend,
    options: Options,
    form: Form,
    body: &[u8],
) -> Result<Reply, Rejection> {
    let parsed: RequestBody = go::parse(body)?;
    let outcome = async {
        let sandbox = parsed.sandbox(options)?;
        if form == Form::Singular {
            require_one_container(backend.pool_summary().await.containers)?;
        }
        backend.release(sandbox).await
    };
    // CNS nests the code, but the plugins look for it at the top, and so miss its errors.
    Ok(Reply::new(outcome.await.err(), |mut status| {
        status["response"] = status.clone();
        status["podIPInfo"] = Value::Null;
        status
    }))
}

async fn assign(
    backend: &impl Backend,
    options: Options,
    form: Form,
    parsed: RequestBody,
) -> Result<Assignment, ApiError> {
    let ip_request = IpRequest {
        pod: parsed.pod()?,
        sandbox: parsed.sandbox(options)?,
        desired: parsed.desired(form)?,
    };
    if ![&parsed.container, &parsed.interface, &parsed.ifname]
        .into_iter()
        .all(|id| is_id(id))
    {
        let message = format!(
            "an ID or interface name has over {MAX_ID_LEN} characters, or one that is not visible ASCII"
        );
        return Err(ApiError::new(Code::InvalidRequest, message));
    }
    let too_many = || {
        ApiError::new(
            Code::Unexpected,
            "a pod here gets two addresses; use /network/requestipconfigs",
        )
    };
    if form == Form::Singular {
        let pool_summary = backend.pool_summary().await;
        require_one_container(pool_summary.containers)?;
        if pool_summary.families > 1 && ip_request.desired.is_empty() {
            return Err(too_many());
        }
    }
    let assignment = backend.request(ip_request, parsed.ifname).await?;
    match assignment.leases.len() {
        0 => Err(ApiError::new(
            Code::AllocationFailed,
            "not enough IPs available: the pool has no addresses",
        )),
        2.. if form == Form::Singular => Err(too_many()),
        _ => Ok(assignment),
    }
}

fn require_one_container(count: usize) -> Result<(), ApiError> {
    if count == 1 {
        return Ok(());
    }
    let message = format!("this route needs exactly one network container, and the node has {count}");
    Err(ApiError::new(Code::InvalidRequest, message))
}

/// The body of all four routes.
#[derive(Default)]
struct RequestBody {
    container: String,
    interface: String,
    ifname: String,
    /// `null` is a context; only a missing key is none.
    context: Option<Value>,
    desired_list: Vec<String>,
    desired_one: String,
}

impl Struct for RequestBody {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        const CONTEXT: &str = "orchestratorContext";
        Ok(Self {
            container: fields.take("infraContainerID")?,
            interface: fields.take("podInterfaceID")?,
            ifname: fields.take("ifname")?,
            context: if fields.has(CONTEXT) {
                Some(fields.take(CONTEXT)?)
            } else {
                None
            },
            desired_list: fields.take("desiredIPAddresses")?,
            desired_one: fields.take("DesiredIPAddress")?,
        })
    }
}

impl RequestBody {
    fn sandbox(&self, options: Options) -> Result<Sandbox, ApiError> {
        let container = self.container.clone();
        if options.manage_endpoint_state && !container.is_empty() {
            return Ok(Sandbox {
                container,
                interface: String::new(),
            });
        }
        if self.interface.is_empty() {
            let key = if options.manage_endpoint_state {
                "infraContainerID"
            } else {
                "podInterfaceID"
            };
            return Err(ApiError::new(Code::BadContext, format!("{key} is missing")));
        }
        Ok(Sandbox {
            container,
            interface: self.interface.clone(),
        })
    }

    fn pod(&self) -> Result<Option<ObjectName>, ApiError> {
        let context = self.context.clone();
        let context =
            context.ok_or_else(|| ApiError::new(Code::NoContext, "orchestratorContext is missing"))?;
        let read = |mut fields: Fields| {
            Ok(crate::pod(
                &fields.take::<String>("podNamespace")?,
                &fields.take::<String>("podName")?,
            ))
        };
        go::decode(context).and_then(read).map_err(|error| {
            let field = format!("orchestratorContext.{}", error.field);
            ApiError::new(
                Code::BadContext,
                format!("{}: {}", field.trim_end_matches('.'), error.cause),
            )
        })
    }

    fn desired(&self, form: Form) -> Result<Vec<IpAddr>, ApiError> {
        let texts = match form {
            Form::Plural => self.desired_list.as_slice(),
            Form::Singular if self.desired_one.is_empty() => &[],
            Form::Singular => std::slice::from_ref(&self.desired_one),
        };
        let addresses: Result<_, _> = texts.iter().map(|text| go::parse_address(text)).collect();
        addresses.map_err(|cause| ApiError::new(Code::InvalidRequest, format!("desired address: {cause}")))
    }
}

/// `IPSubnet` and `GatewayIPAddress` are of the address's own family even in a dual-stack container:
/// `azure-ipam` reads no other prefix length, and `azure-vnet` would fall back to the IPv4 gateway.
fn pod_ip_info(Lease { address, container }: &Lease, assignment: &Assignment) -> Value {
    let own = container.subnet_of(*address);
    let subnet = |subnet: Option<Subnet>| match subnet {
        Some(Subnet { address, .. }) => {
            json!({"IPAddress": address.addr(), "PrefixLength": address.prefix_len()})
        }
        None => json!({"IPAddress": "", "PrefixLength": 0}),
    };
    let gateway = |subnet: Option<Subnet>| subnet.and_then(|it| it.gateway).map_or(json!(""), |it| json!(it));
    // `azure-vnet` keeps only the last entry's list, so each has it all.
    let policies: Vec<_> = assignment.acls.iter().map(endpoint_policy).collect();
    json!({
        "PodIPConfig": {"IPAddress": address, "PrefixLength": own.address.prefix_len()},
        "NetworkContainerPrimaryIPConfig": {
            "IPSubnet": subnet(Some(own)),
            "IPSubnetV6": subnet(container.primary_v6),
            "DNSServers": null,
            "GatewayIPAddress": gateway(Some(own)),
            "GatewayIPv6Address": gateway(container.primary_v6),
        },
        "HostPrimaryIPInfo": {
            "Gateway": assignment.host.gateway,
            "PrimaryIP": assignment.host.address,
            "Subnet": assignment.host.subnet.trunc(),
        },
        "NICType": "InfraNIC",
        "MacAddress": container.mac_address,
        "SkipDefaultRoutes": false,
        "Routes": null,
        "EndpointPolicies": (!policies.is_empty()).then_some(policies),
    })
}

fn endpoint_policy(acl: &Value) -> Value {
    let mut data = acl.as_object().cloned().unwrap_or_default();
    data.insert("Type".into(), "ACL".into());
    json!({"Type": "EndpointPolicy", "Data": data})
}
