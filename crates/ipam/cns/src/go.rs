//! Decodes a JSON value into types as Go's `encoding/json` does: a field's key matches in any case, unknown
//! keys are ignored, and `null` or a missing key is the zero value. Azure has changed the case of keys
//! between releases, and serde's derive cannot match keys without regard to case.

use std::collections::BTreeMap;
use std::net::IpAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fairlead_model::FieldError;
use ipnet::IpNet;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("not JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("{}", if .0.field.is_empty() { .0.cause.clone() } else { .0.to_string() })]
    Field(#[from] FieldError),
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an IP address")]
pub struct InvalidIp(String);

pub fn parse<T: Decode>(bytes: &[u8]) -> Result<T, JsonError> {
    Ok(decode(serde_json::from_slice(bytes)?)?)
}

pub fn decode<T: Decode>(value: Value) -> Result<T, FieldError> {
    if value.is_null() {
        Ok(T::default())
    } else {
        T::decode(value)
    }
}

pub trait Decode: Default {
    /// `value` is not `null`.
    fn decode(value: Value) -> Result<Self, FieldError>;
}

/// A Go struct.
pub trait Struct: Default {
    fn read(fields: Fields) -> Result<Self, FieldError>;
}

/// The fields of an object that have not been taken yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn has(&self, name: &str) -> bool {
        self.0.keys().any(|key| key.eq_ignore_ascii_case(name))
    }

    /// Removes every spelling of the key. The exact one wins, unless it is `null`.
    pub fn take<T: Decode>(&mut self, name: &str) -> Result<T, FieldError> {
        let mut found = self.0.remove(name).unwrap_or_default();
        self.0.retain(|key, value| {
            let same = key.eq_ignore_ascii_case(name);
            if same && found.is_null() {
                found = value.take();
            }
            !same
        });
        decode(found).map_err(|error| within(name, error))
    }
}

impl Struct for Fields {
    fn read(fields: Fields) -> Result<Self, FieldError> {
        Ok(fields)
    }
}

impl<T: Struct> Decode for T {
    fn decode(value: Value) -> Result<Self, FieldError> {
        match value {
            Value::Object(fields) => T::read(Fields(fields)),
            other => Err(expected("an object", &other)),
        }
    }
}

impl Decode for Value {
    fn decode(value: Value) -> Result<Self, FieldError> {
        Ok(value)
    }
}

impl Decode for String {
    fn decode(value: Value) -> Result<Self, FieldError> {
        match value {
            Value::String(text) => Ok(text),
            other => Err(expected("a string", &other)),
        }
    }
}

impl Decode for bool {
    fn decode(value: Value) -> Result<Self, FieldError> {
        value.as_bool().ok_or_else(|| expected("true or false", &value))
    }
}

impl Decode for i64 {
    fn decode(value: Value) -> Result<Self, FieldError> {
        value.as_i64().ok_or_else(|| expected("a whole number", &value))
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(value: Value) -> Result<Self, FieldError> {
        let Value::Array(items) = value else {
            return Err(expected("a list", &value));
        };
        let item = |(index, item)| decode(item).map_err(|error| within(&format!("[{index}]"), error));
        items.into_iter().enumerate().map(item).collect()
    }
}

/// A Go map, whose keys keep their case.
impl<T: Decode> Decode for BTreeMap<String, T> {
    fn decode(value: Value) -> Result<Self, FieldError> {
        let entry = |(key, value): (String, Value)| {
            let value = decode(value).map_err(|error| within(&format!("[{key:?}]"), error))?;
            Ok((key, value))
        };
        Fields::decode(value)?.0.into_iter().map(entry).collect()
    }
}

/// A list of Go's `net.IPNet`, each an address and its mask in base64, without the empty ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(pub Vec<IpNet>);

impl Networks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Decode for Networks {
    fn decode(value: Value) -> Result<Self, FieldError> {
        Ok(Self(
            Vec::<Network>::decode(value)?
                .into_iter()
                .filter_map(|network| network.0)
                .collect(),
        ))
    }
}

impl Serialize for Networks {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_empty() {
            return serializer.serialize_none();
        }
        serializer.collect_seq(self.0.iter().map(|network| {
            let mask = match network.netmask() {
                IpAddr::V4(mask) => BASE64_STANDARD.encode(mask.octets()),
                IpAddr::V6(mask) => BASE64_STANDARD.encode(mask.octets()),
            };
            serde_json::json!({"IP": network.addr(), "Mask": mask})
        }))
    }
}

#[derive(Default)]
struct Network(Option<IpNet>);

impl Struct for Network {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        let address: String = fields.take("IP")?;
        let mask: String = fields.take("Mask")?;
        if address.is_empty() {
            return Ok(Self(None));
        }
        let address = parse_address(&address).map_err(|cause| FieldError::new("IP", cause))?;
        let mask = BASE64_STANDARD
            .decode(mask)
            .map_err(|error| FieldError::new("Mask", error))?;
        let bits = IpNet::from(address).max_prefix_len();
        // Go may hold the mask of an IPv4 address in 16 bytes, of which the last 4 count.
        let counted = mask.iter().rev().take(usize::from(bits / 8));
        let host_bits: u8 = counted.map(|byte| byte.count_zeros() as u8).sum();
        Ok(Self(Some(network(address, bits - host_bits))))
    }
}

/// Returns the address with this prefix length, or the address alone if the length is too great for its
/// family.
pub fn network(address: IpAddr, length: u8) -> IpNet {
    IpNet::new(address, length).unwrap_or_else(|_| address.into())
}

/// To Go, `::ffff:192.0.2.1` is an IPv4 address.
pub fn parse_address(text: &str) -> Result<IpAddr, InvalidIp> {
    let address: IpAddr = text.parse().map_err(|_| InvalidIp(text.into()))?;
    Ok(address.to_canonical())
}

fn expected(wanted: &str, found: &Value) -> FieldError {
    let found = match found {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(_) => "a string".to_owned(),
        scalar => scalar.to_string(),
    };
    FieldError::new("", format!("expected {wanted}, found {found}"))
}

fn within(outer: &str, error: FieldError) -> FieldError {
    let dot = if error.field.is_empty() || error.field.starts_with('[') {
        ""
    } else {
        "."
    };
    FieldError {
        field: format!("{outer}{dot}{}", error.field),
        ..error
    }
}
