//! Label selectors, validated as the API server validates them.

use fairlead_model::FieldError;
use fairlead_model::labels::{Operator, Requirement, Selector, Values};

use super::field::Field;

pub const NULL_LABEL: &str = "has no value, which is ambiguous: `kubectl apply` drops the key, and `kubectl create` \
                              stores \"\"; give it a value, write \"\", or remove it";

/// An absent selector matches everything.
pub fn decode(selector: &Field<'_>) -> Result<Selector, FieldError> {
    terms(selector)?.into_iter().collect()
}

/// Reads each term by itself, so that a fault in one leaves the others.
pub(super) fn terms(selector: &Field<'_>) -> Result<Vec<Result<Requirement, FieldError>>, FieldError> {
    let labels = selector.get("matchLabels")?.entries()?;
    let labels = labels.iter().map(|(key, field)| {
        // Only a file can have a null here.
        if field.is_absent() {
            return Err(field.error(NULL_LABEL));
        }
        Ok(Requirement::equals(key, label_value(key, field)?))
    });
    let expressions = selector.get("matchExpressions")?.items()?;
    Ok(labels.chain(expressions.iter().map(expression)).collect())
}

/// The value of one label, once it and its key are found valid.
pub fn label_value<'a>(key: &str, field: &Field<'a>) -> Result<&'a str, FieldError> {
    let value = field.text()?.unwrap_or_default();
    check_key(key).map_err(|cause| field.error(cause))?;
    if !is_label_value(value) {
        return Err(field.error(format!("{value:?} is not a valid label value")));
    }
    Ok(value)
}

fn expression(expression: &Field<'_>) -> Result<Requirement, FieldError> {
    let key = expression.get("key")?.parse(check_key)?.to_owned();
    let list = expression.get("values")?;
    // Older API servers stored these values unchecked, so any string is read.
    let values: Values = list
        .items()?
        .iter()
        .map(|value| Ok(value.text()?.unwrap_or_default()))
        .collect::<Result<_, FieldError>>()?;
    let operator = expression.get("operator")?;
    let operator = match (operator.text()?.unwrap_or_default(), values.is_empty()) {
        ("In", false) => Operator::In(values),
        ("NotIn", false) => Operator::NotIn(values),
        ("Exists", true) => Operator::Exists,
        ("DoesNotExist", true) => Operator::DoesNotExist,
        (name @ ("In" | "NotIn"), true) => return Err(list.error(format!("{name} needs at least one value"))),
        (name @ ("Exists" | "DoesNotExist"), false) => {
            return Err(list.error(format!("{name} takes no values")));
        }
        (name, _) => return Err(operator.error(format!("{name:?} is not In, NotIn, Exists or DoesNotExist"))),
    };
    Ok(Requirement { key, operator })
}

pub fn check_key(key: &str) -> Result<&str, String> {
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key), |(prefix, name)| (Some(prefix), name));
    let prefix_is_valid = prefix.is_none_or(is_dns_subdomain);
    if prefix_is_valid && is_label_name(name) {
        Ok(key)
    } else {
        Err(format!("{key:?} is not a valid label key"))
    }
}

pub fn is_dns_label(text: &str) -> bool {
    is_word(
        text,
        |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(),
        b"-",
    )
}

pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_label_name(text)
}

fn is_label_name(name: &str) -> bool {
    name.len() <= 63 && is_word(name, |byte| byte.is_ascii_alphanumeric(), b"-_.")
}

/// Whether `text` is made of letters, with `joiners` allowed between its first and last.
fn is_word(text: &str, is_letter: impl Fn(u8) -> bool, joiners: &[u8]) -> bool {
    let mut bytes = text.bytes();
    text.bytes().next().is_some_and(&is_letter)
        && text.bytes().next_back().is_some_and(&is_letter)
        && bytes.all(|byte| is_letter(byte) || joiners.contains(&byte))
}
