//! The query that goes with an enumeration or a read.

use serde::Deserialize;

use crate::error::{Failure, INVALID_JSON, INVALID_PARAMETER};
use crate::node::{Endpoint, Network};

/// One key at a time: nobody is known to combine them.
#[derive(Debug, Deserialize)]
pub(crate) enum Filter {
    #[serde(rename = "ID")]
    Id(String),
    Name(String),
    VirtualNetwork(String),
    State(u32),
    #[serde(skip)]
    Everything,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Query {
    schema_version: SchemaVersion,
    #[serde(default)]
    filter: String,
    #[serde(default, rename = "Flags")]
    _flags: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SchemaVersion {
    major: u32,
}

impl Filter {
    pub(crate) fn of_query(text: &str) -> Result<Self, Failure> {
        let query: Query = serde_json::from_str(text)
            .map_err(|error| Failure::misuse(INVALID_JSON, format!("query: {error}")))?;
        if query.schema_version.major != 2 {
            return Err(Failure::misuse(INVALID_PARAMETER, "only schema 2 is served"));
        }
        if query.filter.is_empty() {
            return Ok(Self::Everything);
        }
        serde_json::from_str(&query.filter)
            .map_err(|error| Failure::misuse(INVALID_PARAMETER, format!("Filter: {error}")))
    }

    pub(crate) fn admits_endpoint(&self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Id(id) => id.eq_ignore_ascii_case(&endpoint.id),
            Self::Name(name) => *name == endpoint.name,
            Self::VirtualNetwork(id) => id.eq_ignore_ascii_case(&endpoint.network),
            Self::State(state) => *state == endpoint.state,
            Self::Everything => true,
        }
    }

    pub(crate) fn admits_network(&self, network: &Network) -> bool {
        match self {
            Self::Id(id) => id.eq_ignore_ascii_case(&network.id),
            Self::Name(name) => *name == network.name,
            Self::VirtualNetwork(_) | Self::State(_) => false,
            Self::Everything => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{ENDPOINT, NETWORK, node, query};

    #[test]
    fn each_key_filters() {
        let node = node([]);
        for (filter, admitted) in [
            (json!({"State": 3}), true),
            (json!({"State": 2}), false),
            (json!({"ID": ENDPOINT.to_uppercase()}), true),
            (json!({"ID": NETWORK}), false),
            (json!({"VirtualNetwork": NETWORK}), true),
            (json!({"VirtualNetwork": ENDPOINT}), false),
            (json!({"Name": "0a1b2c3d-eth0"}), true),
            (json!({"Name": "other"}), false),
        ] {
            let parsed = Filter::of_query(&query(filter.to_string().into())).unwrap();
            assert_eq!(parsed.admits_endpoint(&node.endpoints[ENDPOINT]), admitted, "{filter}");
        }
    }

    #[test]
    fn the_filter_is_a_string_with_one_known_key() {
        for filter in [json!({"State": 3}), Value::from(r#"{"State":3,"Name":"a"}"#), r#"{"Flags":0}"#.into()]
        {
            assert!(Filter::of_query(&query(filter.clone())).unwrap_err().misuse, "{filter}");
        }
        assert!(Filter::of_query("{}").is_err());
        assert!(Filter::of_query(r#"{"SchemaVersion":{"Major":1,"Minor":0}}"#).is_err());
    }
}
