//! What the agent reads of a Service.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::FieldError;
use fairlead_model::address::parse_address;
use serde_json::Value;

use super::field::Field;

/// A headless Service has none.
pub fn cluster_ips(object: &Value) -> Result<BTreeSet<IpAddr>, FieldError> {
    let spec = Field::root(object).get("spec")?;
    let mut fields = spec.get("clusterIPs")?.items()?;
    fields.push(spec.get("clusterIP")?);
    let mut addresses = BTreeSet::new();
    for field in fields {
        if !matches!(field.text()?, None | Some("" | "None")) {
            addresses.insert(field.parse(parse_address)?);
        }
    }
    Ok(addresses)
}
