//! Turns the runtime's environment and network configuration into requests to the agent.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fairlead_model::address::{parse_address, parse_cidr};
use fairlead_model::{ObjectName, Uid};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Code, Error};
use crate::wire::{Add, Allocate, Attachment, NetnsFile, Request};
use crate::{DEFAULT_SOCKET, PLUGIN_TYPE, SOURCE_KEY, VERSIONS};

/// This is longer than a restart of the agent takes.
const DEFAULT_WAIT_SECONDS: u8 = 20;

/// Each part is read only when a command needs it, so that a fault elsewhere cannot fail that command.
pub(crate) struct Invocation<'a> {
    pub environment: &'a BTreeMap<String, String>,
    pub config: Value,
}

#[derive(Deserialize)]
struct PreviousResult {
    interfaces: Option<Vec<Interface>>,
    ips: Option<Vec<Ip>>,
}

#[derive(Deserialize)]
struct Interface {
    #[serde(default)]
    name: String,
    sandbox: Option<String>,
}

#[derive(Deserialize)]
struct Ip {
    address: IpNet,
    interface: Option<i64>,
}

impl Invocation<'_> {
    /// An IPAM plugin is handed the configuration of the plugin that calls it, under that one's type.
    pub fn is_ipam(&self) -> bool {
        self.config["type"] != PLUGIN_TYPE && self.config["ipam"]["type"] == PLUGIN_TYPE
    }

    pub fn version(&self) -> Option<&str> {
        self.config["cniVersion"].as_str()
    }

    /// Fails unless the version is one of ours, and no older than the command.
    pub fn require_version(&self, oldest: &str) -> Result<(), Error> {
        let usable: Vec<_> = VERSIONS
            .into_iter()
            .skip_while(|version| *version != oldest)
            .collect();
        if self.version().is_some_and(|version| usable.contains(&version)) {
            return Ok(());
        }
        let given = &self.config["cniVersion"];
        let usable = usable.join(", ");
        Err(Code::IncompatibleVersion.error(format!(
            "cniVersion is {given}; this command needs one of {usable}"
        )))
    }

    pub fn socket(&self) -> Result<PathBuf, Error> {
        let key = if self.is_ipam() { "ipam.socket" } else { "socket" };
        Ok(self
            .field::<Option<PathBuf>>(key)?
            .unwrap_or_else(|| DEFAULT_SOCKET.into()))
    }

    /// How long an ADD waits for an agent that is down.
    pub fn wait(&self) -> Result<Duration, Error> {
        let key = if self.is_ipam() {
            "ipam.waitSeconds"
        } else {
            "waitSeconds"
        };
        let seconds = self.field::<Option<u8>>(key)?.unwrap_or(DEFAULT_WAIT_SECONDS);
        Ok(Duration::from_secs(seconds.into()))
    }

    pub fn exempt_namespaces(&self) -> Result<Vec<String>, Error> {
        Ok(self.field::<Option<_>>("exemptNamespaces")?.unwrap_or_default())
    }

    pub fn is_exempt(&self) -> Result<bool, Error> {
        let namespace = self.argument("K8S_POD_NAMESPACE");
        Ok(self
            .exempt_namespaces()?
            .iter()
            .any(|exempt| exempt == "*" || Some(&**exempt) == namespace))
    }

    pub fn previous_result(&self) -> Result<&Value, Error> {
        Some(&self.config["prevResult"])
            .filter(|result| result.is_object())
            .ok_or_else(|| {
                Code::InvalidConfig
                    .error("there is no prevResult: chain this plugin after one that gives addresses")
            })
    }

    /// Both names are checked, since they become the name of a file.
    pub fn attachment(&self) -> Result<Attachment, Error> {
        let in_interface = |c: char| !c.is_whitespace() && !std::path::is_separator(c) && c != ':';
        Ok(Attachment {
            container: checked("CNI_CONTAINERID", self.variable("CNI_CONTAINERID"), in_name)?.into(),
            interface: checked("CNI_IFNAME", self.variable("CNI_IFNAME"), in_interface)?.into(),
        })
    }

    pub fn add(&self) -> Result<Add, Error> {
        let attachment = self.attachment()?;
        let netns = self.netns()?;
        let (addresses, host_interfaces) = self.addresses_and_host_interfaces(&attachment)?;
        Ok(Add {
            attachment,
            network: self.field("name")?,
            pod: self.pod()?,
            uid: self.argument("K8S_POD_UID").map(Uid::new),
            addresses,
            host_interfaces,
            netns,
            exempt: self.is_exempt().unwrap_or(false),
            chained_by_hand: self.config[SOURCE_KEY].is_null(),
        })
    }

    pub fn allocate(&self) -> Result<Allocate, Error> {
        Ok(Allocate {
            attachment: self.attachment()?,
            network: self.field("name")?,
            // Podman gives a name and no namespace.
            pod: self
                .argument("K8S_POD_NAMESPACE")
                .map(|_| self.pod())
                .transpose()?,
            uid: self.argument("K8S_POD_UID").map(Uid::new),
            netns: self.netns()?,
            desired: self.desired()?,
        })
    }

    pub fn check(&self) -> Result<Request, Error> {
        let attachment = self.attachment()?;
        Ok(Request::Check {
            addresses: self.addresses_and_host_interfaces(&attachment)?.0,
            attachment,
        })
    }

    /// Returns `None` if the runtime gives no list of valid attachments, which differs from an empty one.
    pub fn gc(&self) -> Result<Option<Request>, Error> {
        #[derive(Deserialize)]
        struct Valid {
            #[serde(rename = "containerID")]
            container: String,
            ifname: String,
        }
        // The specification first came out with the second name.
        let keys = ["cni.dev/valid-attachments", "cni.dev/attachments"];
        let Some(key) = keys.into_iter().find(|key| self.config.get(key).is_some()) else {
            return Ok(None);
        };
        let valid = (self.field::<Option<Vec<Valid>>>(key)?.into_iter().flatten()).map(
            |Valid { container, ifname }| Attachment {
                container,
                interface: ifname,
            },
        );
        let network = self.field("name")?;
        let valid = valid.collect();
        Ok(Some(if self.is_ipam() {
            Request::GcLeases { network, valid }
        } else {
            Request::Gc { network, valid }
        }))
    }

    fn pod(&self) -> Result<ObjectName, Error> {
        let argument = |name| checked(&format!("{name} in CNI_ARGS"), self.argument(name), in_name);
        Ok(ObjectName::new(
            argument("K8S_POD_NAMESPACE")?,
            argument("K8S_POD_NAME")?,
        ))
    }

    fn netns(&self) -> Result<Option<NetnsFile>, Error> {
        Ok(NetnsFile::at(Path::new(checked(
            "CNI_NETNS",
            self.variable("CNI_NETNS"),
            |_| true,
        )?)))
    }

    /// Collects the requested addresses from all three places, as `host-local` reads them. A prefix length is ignored.
    fn desired(&self) -> Result<Vec<IpAddr>, Error> {
        let parse = |text: &str, place: &str, code: Code| {
            let address = match text.split_once('/') {
                Some((address, _)) => parse_cidr(text).and_then(|_| parse_address(address)),
                None => parse_address(text),
            };
            address.map_err(|error| code.error(format!("{place}: {error}")))
        };
        let mut desired = BTreeSet::new();
        for key in ["runtimeConfig.ips", "args.cni.ips"] {
            for text in self.field::<Option<Vec<&str>>>(key)?.unwrap_or_default() {
                desired.insert(parse(text, key, Code::InvalidConfig)?);
            }
        }
        for text in self.argument("IP").into_iter().flat_map(|list| list.split(',')) {
            desired.insert(parse(text.trim(), "IP in CNI_ARGS", Code::InvalidEnvironment)?);
        }
        Ok(desired.into_iter().collect())
    }

    /// Returns the sandbox's addresses, and the names of the node's interfaces.
    pub fn addresses_and_host_interfaces(
        &self,
        attachment: &Attachment,
    ) -> Result<(BTreeSet<IpAddr>, Vec<String>), Error> {
        let result = PreviousResult::deserialize(self.previous_result()?)
            .map_err(|error| Code::Undecodable.error(format!("prevResult cannot be read: {error}")))?;
        let interfaces = result.interfaces.unwrap_or_default();
        // Some plugins list the sandbox's interface without saying that it is in the sandbox.
        let is_hosts = |interface: &&Interface| {
            interface.sandbox.as_deref().is_none_or(str::is_empty) && interface.name != attachment.interface
        };
        let interface_of = |ip: &Ip| interfaces.get(usize::try_from(ip.interface?).ok()?);
        let addresses: BTreeSet<_> = (result.ips.iter().flatten())
            .filter(|ip| interface_of(ip).filter(is_hosts).is_none())
            .map(|ip| ip.address.addr().to_canonical())
            .collect();
        if addresses.is_empty() {
            return Err(Code::InvalidConfig.error("prevResult gives the sandbox no address to protect"));
        }
        Ok((
            addresses,
            interfaces
                .iter()
                .filter(is_hosts)
                .map(|interface| interface.name.clone())
                .collect(),
        ))
    }

    /// `key` is a key of the configuration, or else a path with dots.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T, Error> {
        let nested = || key.split('.').fold(&self.config, |value, key| &value[key]);
        T::deserialize(self.config.get(key).unwrap_or_else(nested))
            .map_err(|error| Code::InvalidConfig.error(format!("{key}: {error}")))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.environment
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    fn argument(&self, name: &str) -> Option<&str> {
        let mut pairs = self
            .variable("CNI_ARGS")?
            .split(';')
            .filter_map(|pair| pair.split_once('='));
        pairs
            .find(|(key, value)| *key == name && !value.is_empty())
            .map(|(_, value)| value)
    }
}

fn checked<'a>(name: &str, value: Option<&'a str>, allowed: fn(char) -> bool) -> Result<&'a str, Error> {
    let value = value.ok_or_else(|| Code::InvalidEnvironment.error(format!("{name} is missing")))?;
    match value.chars().find(|c| !allowed(*c)) {
        Some(bad) => Err(Code::InvalidEnvironment.error(format!("{name} cannot contain {bad:?}"))),
        None => Ok(value),
    }
}

fn in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn addresses_and_host_interfaces(result: Value) -> (Vec<String>, Vec<String>) {
        let invocation = Invocation {
            environment: &BTreeMap::new(),
            config: json!({"prevResult": result}),
        };
        let attachment = Attachment {
            container: "c1".into(),
            interface: "eth0".into(),
        };
        let (addresses, interfaces) = invocation.addresses_and_host_interfaces(&attachment).unwrap();
        (addresses.iter().map(IpAddr::to_string).collect(), interfaces)
    }

    #[test]
    fn an_address_of_the_nodes_side_is_not_the_pods() {
        let (addresses, interfaces) = addresses_and_host_interfaces(json!({
            "interfaces": [{"name": "cni0"}, {"name": "veth1", "sandbox": ""},
                {"name": "eth0", "sandbox": "/n"}],
            "ips": [
                {"address": "198.18.0.1/24", "interface": 0},
                {"address": "198.18.0.5/24", "interface": 2, "gateway": "198.18.0.1"},
                {"address": "2001:db8::5/64", "interface": 2},
            ],
        }));
        assert_eq!(addresses, ["198.18.0.5", "2001:db8::5"]);
        assert_eq!(interfaces, ["cni0", "veth1"]);
    }

    #[test]
    fn an_address_is_the_pods_unless_it_is_plainly_the_nodes() {
        for index in [json!(null), json!(-1), json!(0), json!(7)] {
            let ips = [json!({"version": "4", "address": "198.18.0.5/16", "interface": index})];
            let found = addresses_and_host_interfaces(json!({"interfaces": [{"name": "eth0"}], "ips": ips}));
            assert_eq!(found, (vec!["198.18.0.5".into()], vec![]), "{index}");
        }
    }

    #[test]
    fn a_gc_without_a_list_differs_from_one_with_an_empty_list() {
        let gc = |config| {
            Invocation {
                environment: &BTreeMap::new(),
                config,
            }
            .gc()
            .unwrap()
        };
        assert_eq!(gc(json!({"name": "pods"})), None);
        let all = Some(Request::Gc {
            network: "pods".into(),
            valid: BTreeSet::new(),
        });
        assert_eq!(
            gc(json!({"name": "pods", "cni.dev/valid-attachments": null})),
            all
        );
        assert_eq!(gc(json!({"name": "pods", "cni.dev/attachments": []})), all);
    }
}
