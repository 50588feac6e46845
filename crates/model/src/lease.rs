//! Requests for pod IP addresses, and the sandboxes that own them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use crate::ObjectName;
use crate::pool_config::Container;

/// The owner of IP addresses is a sandbox and never a pod: a pod's next sandbox is a new owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sandbox {
    /// The container runtime's ID. Azure's old state files lack it.
    pub container: String,
    /// The caller's name for one interface, such as `3f813b02-eth0`. Empty stands for them all.
    pub interface: String,
}

impl Sandbox {
    /// Returns an ID that is the same for each of the sandbox's interfaces.
    pub fn id(&self) -> &str {
        if self.container.is_empty() {
            &self.interface
        } else {
            &self.container
        }
    }

    /// An interface's name holds only 8 characters of the ID, so it decides only where an ID is missing.
    pub fn is(&self, other: &Self) -> bool {
        if self.container.is_empty() || other.container.is_empty() {
            return self
                .interface_names()
                .any(|name| other.interface_names().any(|theirs| theirs == name));
        }
        self.container == other.container
            && (self.interface == other.interface || self.interface.is_empty() || other.interface.is_empty())
    }

    fn interface_names(&self) -> impl Iterator<Item = String> {
        let first = (self.interface.is_empty() || self.interface == self.container)
            .then(|| format!("{}-eth0", self.container.chars().take(8).collect::<String>()));
        [self.interface.clone()]
            .into_iter()
            .filter(|name| !name.is_empty())
            .chain(first)
    }
}

/// Prints the key under which CNS records the sandbox.
impl fmt::Display for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.interface.is_empty() {
            &self.container
        } else {
            &self.interface
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpRequest {
    pub sandbox: Sandbox,
    pub pod: Option<ObjectName>,
    /// If this is not empty, exactly these addresses are requested.
    pub desired: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub sandbox: Sandbox,
    pub pod: Option<ObjectName>,
    pub addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub address: IpAddr,
    pub container: Arc<Container>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AddressState {
    PendingProgramming,
    Available,
    /// This includes an address with no known owner that a Pod or the node shows in use.
    Assigned,
    PendingRelease,
}

/// One address of the pool, for the debug routes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressStatus {
    /// Azure's name for it, or else the address.
    pub id: String,
    pub address: IpAddr,
    pub container_id: String,
    pub state: AddressState,
    pub owner: Option<Owner>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_decides_only_where_an_id_is_missing() {
        let is = |(container, interface): (&str, &str), other: (&str, &str)| {
            let one = Sandbox {
                container: container.into(),
                interface: interface.into(),
            };
            let other = Sandbox {
                container: other.0.into(),
                interface: other.1.into(),
            };
            assert_eq!(one.is(&other), other.is(&one));
            one.is(&other)
        };
        let short = "3f813b02-eth0";
        let first = "3f813b02aa";
        let second = "3f813b02bb";
        assert!(!is((first, short), (second, short)));
        assert!(!is((first, short), (first, "3f813b02-eth1")));
        assert!(is((first, short), (first, "")));
        assert!(is(("", short), (first, short)));
        assert!(is(("", short), (first, "")));
        assert!(is(("", short), (first, first)));
        assert!(!is(("", short), (first, "3f813b02-eth1")));
        assert!(!is(("", short), ("77777777aa", "")));
    }
}
