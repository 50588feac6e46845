//! The query that goes with an enumeration or a read.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::{Failure, INVALID_JSON, INVALID_PARAMETER};
use crate::faults::Filters;
use crate::node::{Endpoint, Network};

#[derive(Debug, Deserialize)]
pub(crate) enum Filter {
    #[serde(rename = "ID")]
    Id(String),
    Name(String),
    VirtualNetwork(String),
    State(u32),
    #[serde(skip)]
    AllOf(Vec<Filter>),
    #[serde(skip)]
    Nothing,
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
pub(crate) struct SchemaVersion {
    major: u32,
}

impl SchemaVersion {
    pub(crate) fn check(&self) -> Result<(), Failure> {
        if self.major != 2 {
            return Err(Failure::misuse(INVALID_PARAMETER, "only schema 2 is served"));
        }
        Ok(())
    }
}

impl Filter {
    pub(crate) fn of_query(text: &str, filters: Filters) -> Result<Self, Failure> {
        let query: Query = serde_json::from_str(text)
            .map_err(|error| Failure::misuse(INVALID_JSON, format!("query: {error}")))?;
        query.schema_version.check()?;
        if query.filter.is_empty() || filters == Filters::Ignored {
            return Ok(Self::AllOf(Vec::new()));
        }
        let each_key = |keys: Map<String, Value>| {
            keys.into_iter()
                .map(|(key, value)| serde_json::from_value(json!({key: value})))
                .collect()
        };
        let filter = if filters == Filters::AllKeys {
            serde_json::from_str(&query.filter)
                .and_then(each_key)
                .map(Self::AllOf)
        } else {
            serde_json::from_str(&query.filter)
        };
        match filter.map_err(|error| Failure::misuse(INVALID_PARAMETER, format!("Filter: {error}")))? {
            Self::State(_) if filters == Filters::BlindToState => Ok(Self::Nothing),
            filter => Ok(filter),
        }
    }

    pub(crate) fn admits_endpoint(&self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Id(id) => id.eq_ignore_ascii_case(&endpoint.id),
            Self::Name(name) => *name == endpoint.name,
            Self::VirtualNetwork(id) => id.eq_ignore_ascii_case(&endpoint.network),
            Self::State(state) => *state == endpoint.state,
            Self::AllOf(filters) => filters.iter().all(|filter| filter.admits_endpoint(endpoint)),
            Self::Nothing => false,
        }
    }

    pub(crate) fn admits_network(&self, network: &Network) -> bool {
        match self {
            Self::Id(id) => id.eq_ignore_ascii_case(&network.id),
            Self::Name(name) => *name == network.name,
            Self::VirtualNetwork(_) | Self::State(_) | Self::Nothing => false,
            Self::AllOf(filters) => filters.iter().all(|filter| filter.admits_network(network)),
        }
    }
}

#[cfg(test)]
mod tests {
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
            let parsed = Filter::of_query(&query(filter.to_string().into()), Filters::OneKey).unwrap();
            assert_eq!(
                parsed.admits_endpoint(&node.endpoints[ENDPOINT]),
                admitted,
                "{filter}"
            );
        }
    }

    #[test]
    fn the_filter_is_a_string_with_one_known_key() {
        for filter in [
            json!({"State": 3}),
            Value::from(r#"{"State":3,"Name":"a"}"#),
            r#"{"Flags":0}"#.into(),
        ] {
            assert!(
                Filter::of_query(&query(filter.clone()), Filters::OneKey)
                    .unwrap_err()
                    .misuse,
                "{filter}"
            );
        }
        assert!(Filter::of_query("{}", Filters::OneKey).is_err());
        assert!(Filter::of_query(r#"{"SchemaVersion":{"Major":1,"Minor":0}}"#, Filters::OneKey).is_err());
    }
}
