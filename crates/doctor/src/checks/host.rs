//! Turns the answers of the node's kernel, iptables and HNS into findings.

use fairlead_hns::{DirectServerReturn, HcnError};
use fairlead_iptables::Error as IptablesError;
use fairlead_model::address::Family;
use fairlead_nft::Error;
use fairlead_nft::probe::{Bypass, Interfaces};
use fairlead_policy_analysis::text::count;
use fairlead_snat::BackendChoice;

use crate::options::Roles;
use crate::{Finding, TIMEOUT};

/// The kernel's answer to a read decides, since a capability counts only in its own user namespace.
pub fn capability(read_error: Option<&Error>) -> Finding {
    match read_error {
        None => Finding::ok("this process has CAP_NET_ADMIN"),
        Some(Error::Capability { .. }) => Finding::failure(
            "this process lacks CAP_NET_ADMIN",
            "run as root; in a pod, set hostNetwork and add NET_ADMIN to securityContext.capabilities",
        ),
        Some(error) => Finding::skipped(error),
    }
}

pub fn kernel(dry_run: Result<Option<Error>, Error>) -> Finding {
    match dry_run {
        Ok(None) => Finding::ok("nftables accepts the agent's rules in a dry run"),
        Ok(Some(error)) => Finding::warning(
            format!("policy can be enforced, but denied packets not counted or logged: {error}"),
            "load or build into the kernel nft_log and nft_limit",
        ),
        Err(error) => kernel_failure(error),
    }
}

pub fn conntrack(listing: Result<(), Error>) -> Finding {
    listing.map_or_else(kernel_failure, |()| {
        Finding::ok("tracked connections can be listed over netlink")
    })
}

fn kernel_failure(error: Error) -> Finding {
    match error {
        Error::Feature {
            attempt,
            cause,
            feature,
        } => Finding::failure(
            Error::Other { attempt, cause },
            format!("load or build into the kernel {feature}"),
        ),
        error => Finding::failure(
            error,
            "look in `dmesg` for the cause, and for a module that failed to load",
        ),
    }
}

pub fn iptables(choice: Result<Option<BackendChoice>, IptablesError>, roles: Roles) -> Finding {
    let error = match choice {
        Ok(Some(BackendChoice { backend, reason })) => {
            return Finding::ok(format!("--iptables auto picks {backend}: {reason}"));
        }
        Ok(None) => return Finding::skipped("no back end was chosen"),
        Err(error) => error,
    };
    let fix = match error {
        IptablesError::NotLinux => "leave snat out of --roles",
        IptablesError::NotInstalled | IptablesError::BackendNotInstalled(_) => "install the iptables package",
        _ => "make `iptables -t nat -S` work here; in a container, mount the host's /run/xtables.lock",
    };
    let note = if roles.snat {
        ""
    } else {
        "; policy needs it only to remove Azure NPM's leftovers"
    };
    Finding::fault(roles.snat, error, format!("{fix}{note}"))
}

/// A bridge of veth ports may be Docker's, and pods may have no IPv6. Only their addresses can tell.
pub fn bridges(interfaces: &Interfaces, knows_pods: bool) -> Vec<Finding> {
    let to_finding = |bypass: &Bypass| {
        let Bypass::Bridge { family, .. } = bypass else {
            return None;
        };
        let is_failure = interfaces.of_pods.contains(bypass) || (!knows_pods && *family == Family::V4);
        let family = if *family == Family::V4 { "IPv4" } else { "IPv6" };
        let caveat = if is_failure {
            ""
        } else {
            ", though no pod is known to send any"
        };
        Some(Finding::fault(
            is_failure,
            format!("{family} {}{caveat}", bypass.cause()),
            bypass.remedy(),
        ))
    };
    let findings: Vec<_> = interfaces
        .of_pods
        .union(&interfaces.of_veth_ports)
        .filter_map(to_finding)
        .collect();
    if findings.is_empty() {
        vec![Finding::ok("no bridge lets pods' traffic bypass nftables")]
    } else {
        findings
    }
}

pub fn cilium(interfaces: &Interfaces) -> Finding {
    if interfaces.of_pods.contains(&Bypass::Cilium) {
        return Finding::failure(Bypass::Cilium.cause(), Bypass::Cilium.remedy());
    }
    Finding::ok("Cilium does not run on this node")
}

pub fn hns(endpoints: Option<Result<usize, HcnError>>) -> Finding {
    match endpoints {
        Some(Ok(number)) => Finding::ok(format!("HNS lists {}", count(number, "endpoint"))),
        Some(Err(error)) => Finding::failure(
            format!("HNS cannot list its endpoints: {error}"),
            "run as an administrator or in a HostProcess pod, and check the service with `Get-Service hns`",
        ),
        None => Finding::failure(
            format!("HNS did not answer within {} s", TIMEOUT.as_secs()),
            "check the service with `Get-Service hns`; drain the node before restarting it",
        ),
    }
}

/// `detected` is `None` if HNS did not answer.
pub fn direct_server_return(detected: Option<Result<DirectServerReturn, HcnError>>) -> Finding {
    let unchecked = |cause| Finding::failure(format!("cannot be checked: {cause}"), "see the check `hns`");
    match detected {
        Some(Ok(DirectServerReturn::Enabled)) => Finding::ok("Services keep their clients' addresses"),
        Some(Ok(DirectServerReturn::Disabled)) => {
            Finding::failure(DirectServerReturn::PROBLEM, DirectServerReturn::REMEDY)
        }
        Some(Ok(DirectServerReturn::NoServices)) => {
            Finding::skipped("HNS has no load balancer for a ClusterIP")
        }
        Some(Err(error)) => unchecked(error.to_string()),
        None => unchecked("HNS did not answer".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_kernel_feature_is_named_in_the_fix() {
        let error = Error::Feature {
            attempt: "add a rule".into(),
            cause: "no".into(),
            feature: "nft_ct",
        };
        let expected = Finding::failure("cannot add a rule: no", "load or build into the kernel nft_ct");
        assert_eq!(
            [kernel(Err(error.clone())), conntrack(Err(error))],
            [expected.clone(), expected]
        );
    }
}
