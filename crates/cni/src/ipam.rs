//! The plugin as `"ipam": {"type": "fairlead"}`, which `ptp` or `bridge` asks for addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::VERSIONS;
use crate::error::{Code, Error};
use crate::invocation::Invocation;
use crate::missed::MissedDels;
use crate::plugin::{Outcome, answer, unexpected, unless_refused, wait_for_agent};
use crate::wire::{Leased, PLUGIN_TIMEOUT, Reply, Request};

/// These versions have no plugin chains. The first is also the default when `cniVersion` is missing.
const UNCHAINED_VERSIONS: [&str; 2] = ["0.1.0", "0.2.0"];
/// A configuration that was written for `host-local` may still have these keys.
const IGNORED_KEYS: [&str; 6] = [
    "ranges",
    "subnet",
    "rangeStart",
    "rangeEnd",
    "gateway",
    "resolvConf",
];

#[derive(Deserialize, Serialize)]
struct Route {
    dst: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    gw: Option<IpAddr>,
    /// Other keys, such as `mtu` and `table`, are passed on to the calling plugin.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub(crate) fn add(call: &Invocation<'_>) -> Result<Outcome, Error> {
    // The whole call is validated before it takes an address.
    let version = version(call)?;
    let socket = call.socket()?;
    let allocate = call.allocate()?;
    let routes = call
        .field::<Option<Vec<Route>>>("ipam.routes")?
        .unwrap_or_default();
    // A runtime may use a container's ID again, and the earlier DEL must not end this lease.
    MissedDels::of_leases(&socket).forget(&allocate.attachment);
    let reply = wait_for_agent(&socket, &Request::Allocate(allocate), call.wait()?)?;
    let leased = match unless_refused(reply, Code::TryAgainLater)? {
        Reply::Leased { addresses } if !addresses.is_empty() => addresses,
        other => return Err(unexpected(&other)),
    };
    let ignored: Vec<_> = IGNORED_KEYS
        .into_iter()
        .filter(|key| !call.config["ipam"][key].is_null())
        .collect();
    let warning =
        (!ignored.is_empty()).then(|| format!("ignoring these keys of ipam: {}", ignored.join(", ")));
    Ok(Outcome {
        warning,
        ..Outcome::with_output(result(version, &leased, &routes))
    })
}

pub(crate) fn check(call: &Invocation<'_>) -> Result<Outcome, Error> {
    call.require_version("0.4.0")?;
    let attachment = call.attachment()?;
    let request = Request::CheckLease {
        attachment: attachment.clone(),
    };
    if let Reply::Leased { addresses } = answer(&call.socket()?, request, PLUGIN_TIMEOUT, Code::NotLeased)?
        && call.previous_result().is_ok()
    {
        let (held, _) = call.addresses_and_host_interfaces(&attachment)?;
        if let Some(other) = addresses
            .iter()
            .find(|leased| !held.contains(&leased.address.addr()))
        {
            let message = format!(
                "{attachment} has a lease of {}, which prevResult lacks",
                other.address
            );
            return Err(Code::NotLeased.error(message));
        }
    }
    Ok(Outcome::success_despite(Ok(())))
}

fn version(call: &Invocation<'_>) -> Result<&'static str, Error> {
    let given = &call.config["cniVersion"];
    let known = [&UNCHAINED_VERSIONS[..], &VERSIONS].concat();
    if given.is_null() || given == "" {
        return Ok(UNCHAINED_VERSIONS[0]);
    }
    known
        .iter()
        .copied()
        .find(|version| given == version)
        .ok_or_else(|| {
            Code::IncompatibleVersion.error(format!(
                "cniVersion is {given}, and not one of {}",
                known.join(", ")
            ))
        })
}

/// Routes of a family in which the pod has no address are left out, so one file suits every node.
fn result(version: &str, leased: &[Leased], routes: &[Route]) -> Value {
    let family = |net: &IpNet| if net.addr().is_ipv4() { "4" } else { "6" };
    let routes_for = |leased: &[Leased]| {
        let is_usable = |route: &&Route| {
            leased
                .iter()
                .any(|one| family(&one.address) == family(&route.dst))
        };
        json!(routes.iter().filter(is_usable).collect::<Vec<_>>())
    };
    let entry = |key: &str, one: &Leased| {
        let mut entry = json!({key: one.address});
        if let Some(gateway) = one.gateway {
            entry["gateway"] = json!(gateway);
        }
        entry
    };
    let mut result = json!({"cniVersion": version, "dns": {}});
    if UNCHAINED_VERSIONS.contains(&version) {
        // There is room for one address of each family, and the first gets it.
        for one in leased.iter().rev() {
            let key = format!("ip{}", family(&one.address));
            result[&key] = entry("ip", one);
            result[&key]["routes"] = routes_for(&[*one]);
        }
        return result;
    }
    let ip = |one: &Leased| {
        let mut ip = entry("address", one);
        if version.starts_with("0.") {
            ip["version"] = family(&one.address).into();
        }
        ip
    };
    result["ips"] = leased.iter().map(ip).collect();
    result["routes"] = routes_for(leased);
    result
}
