//! `azure-vnet.json`: host interfaces hold networks, which hold endpoints.

use std::collections::BTreeMap;
use std::path::Path;

use fairlead_model::FieldError;
use fairlead_model::lease::{Owner, Sandbox};

use super::{StateError, is_infra, parse, read_if_present};
use crate::go::{Fields, Networks, Struct};

/// Reads the owners in the file. One that is missing or empty has none: CNS's manifest creates an empty one
/// in order to mount it.
///
/// CNS looks only at the network named `azure`, but an address in any other is just as much in use.
pub fn vnet_owners(path: impl AsRef<Path>) -> Result<Vec<Owner>, StateError> {
    let path = path.as_ref();
    let Some(bytes) = read_if_present(path)?.filter(|bytes| !bytes.trim_ascii().is_empty()) else {
        return Ok(Vec::new());
    };
    let File(Manager(interfaces)) = parse(path, &bytes)?;
    let networks = interfaces
        .into_values()
        .flat_map(|interface| interface.0.into_values());
    Ok(networks
        .flat_map(|network| network.0)
        .filter_map(|(id, endpoint)| endpoint.owner(id))
        .collect())
}

/// Defines a Go struct of which only one field is read.
macro_rules! level {
    ($name:ident, $key:literal, $inner:ty) => {
        #[derive(Default)]
        struct $name($inner);

        impl Struct for $name {
            fn read(mut fields: Fields) -> Result<Self, FieldError> {
                fields.take($key).map(Self)
            }
        }
    };
}

level!(File, "Network", Manager);
level!(Manager, "ExternalInterfaces", BTreeMap<String, HostInterface>);
level!(HostInterface, "Networks", BTreeMap<String, Network>);
level!(Network, "Endpoints", BTreeMap<String, Endpoint>);

#[derive(Default)]
struct Endpoint {
    container: String,
    pod_name: String,
    pod_namespace: String,
    nic_type: String,
    addresses: Networks,
}

impl Struct for Endpoint {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        Ok(Self {
            container: fields.take("ContainerID")?,
            pod_name: fields.take("PODName")?,
            pod_namespace: fields.take("PODNameSpace")?,
            nic_type: fields.take("NICType")?,
            addresses: fields.take("IPAddresses")?,
        })
    }
}

impl Endpoint {
    fn owner(self, id: String) -> Option<Owner> {
        (is_infra(&self.nic_type) && !self.addresses.is_empty()).then(|| Owner {
            sandbox: Sandbox {
                container: self.container,
                interface: id,
            },
            pod: crate::pod(&self.pod_namespace, &self.pod_name),
            addresses: self.addresses.0.iter().map(|network| network.addr()).collect(),
        })
    }
}
