//! Expands an OpenShift Template with its parameters' default values, as `oc process` would.

use serde_json::Value;

pub(crate) fn objects(template: &Value) -> Vec<Value> {
    let parameters = template["parameters"].as_array().into_iter().flatten();
    let defaults: Vec<_> = parameters
        .filter_map(|parameter| Some((parameter["name"].as_str()?, parameter["value"].as_str()?)))
        .collect();
    let mut objects = template["objects"].as_array().cloned().unwrap_or_default();
    for object in &mut objects {
        substitute(object, &defaults);
    }
    objects
}

fn substitute(value: &mut Value, defaults: &[(&str, &str)]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| substitute(item, defaults)),
        Value::Object(fields) => fields.values_mut().for_each(|field| substitute(field, defaults)),
        Value::String(text) => *value = expand(text, defaults),
        _ => {}
    }
}

/// A parameter with no default stays as it is written.
fn expand(text: &str, defaults: &[(&str, &str)]) -> Value {
    let default_of = |name: &str| {
        defaults
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| *value)
    };
    // `${{NAME}}` stands for a value that is not a string.
    let typed = text.strip_prefix("${{").and_then(|rest| rest.strip_suffix("}}"));
    if let Some(default) = typed.and_then(default_of) {
        return serde_json::from_str(default).unwrap_or_else(|_| default.into());
    }
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part
            .split_once('}')
            .and_then(|(name, rest)| Some([default_of(name)?, rest]))
        {
            Some(pieces) => expanded.extend(pieces),
            None => expanded.extend(["${", part]),
        }
    }
    expanded.into()
}
