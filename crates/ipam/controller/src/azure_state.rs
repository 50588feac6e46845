//! The owners that CNS and `azure-vnet` have on record.

use std::path::Path;

use fairlead_cns::state::{self, Endpoints, StateError};
use fairlead_model::lease::Owner;

use super::IpamConfig;

#[derive(Default)]
pub(super) struct Records {
    pub owners: Vec<Owner>,
    /// If they are ours to keep from now on.
    pub endpoints: Option<Endpoints>,
    /// The Pods and the node's own network make up for these.
    pub damage: Vec<String>,
}

/// The file that the configuration keeps current is believed. The other may be years old, so it is read only
/// for want of that one, as when a node changes its plugin.
pub(super) fn read(config: &IpamConfig) -> Result<Records, StateError> {
    let mut records = Records::default();
    if !config.is_from_azure() {
        return Ok(records);
    }
    let (path, is_managed) = (&config.endpoints_file, config.cns.manage_endpoint_state);
    if is_managed {
        let endpoints = records
            .unless_damaged(Endpoints::read(path), Some(path))?
            .flatten();
        records.owners = match &endpoints {
            Some(endpoints) => endpoints.owners(),
            None => records
                .unless_damaged(state::vnet_owners(&config.vnet_file), None)?
                .unwrap_or_default(),
        };
        records.endpoints = Some(endpoints.unwrap_or_default());
    } else if config.vnet_file.exists() {
        records.owners = records
            .unless_damaged(state::vnet_owners(&config.vnet_file), None)?
            .unwrap_or_default();
    } else {
        let endpoints = records.unless_damaged(Endpoints::read(path), None)?.flatten();
        records.owners = endpoints.iter().flat_map(Endpoints::owners).collect();
    }
    Ok(records)
}

impl Records {
    /// A damaged file is set aside only if it is `ours` to write.
    fn unless_damaged<T>(
        &mut self,
        read: Result<T, StateError>,
        ours: Option<&Path>,
    ) -> Result<Option<T>, StateError> {
        match read {
            Err(error) if error.is_damage() => {
                let fate = ours.map_or("it is left as it is".into(), fairlead_runtime::state::set_aside);
                self.damage.push(format!("{error}; {fate}"));
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
