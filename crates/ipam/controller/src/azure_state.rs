//! Reads the owners from the state files of CNS and `azure-vnet`, for the take-over.

use std::path::Path;

use fairlead_cns::state::{self, Endpoints, StateError};
use fairlead_model::lease::Owner;

use super::IpamConfig;

#[derive(Default)]
pub(super) struct AzureState {
    pub owners: Vec<Owner>,
    /// This is `Some` if the role is to maintain the endpoint records from now on.
    pub endpoints: Option<Endpoints>,
    /// Each describes a damaged file. The Pods and the scan of the node make up for what it held.
    pub damage: Vec<String>,
}

/// The file that the configuration keeps current is trusted. The other may be years old, so it is read only
/// if that one is missing, as when a node changes its plugin.
pub(super) fn read(config: &IpamConfig) -> Result<AzureState, StateError> {
    let mut records = AzureState::default();
    if !config.is_from_azure() {
        return Ok(records);
    }
    let path = &config.endpoints_file;
    let is_managed = config.cns.manage_endpoint_state;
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

impl AzureState {
    /// A damaged file is set aside only if it is `ours` to write.
    fn unless_damaged<T>(
        &mut self,
        read: Result<T, StateError>,
        ours: Option<&Path>,
    ) -> Result<Option<T>, StateError> {
        match read {
            Err(error) if error.is_damage() => {
                let fate = ours.map_or(
                    "it is left as it is".into(),
                    fairlead_runtime::state::rename_damaged,
                );
                self.damage.push(format!("{error}; {fate}"));
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
