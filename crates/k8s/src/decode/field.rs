//! A cursor over a JSON value that knows its own path, so that every error names its field.

use std::fmt::Display;

use fairlead_model::FieldError;
use serde_json::{Map, Value};

/// As in the API server, `null` and absent are the same.
#[derive(Clone, Debug)]
pub struct Field<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self {
            value,
            path: String::new(),
        }
    }

    pub fn value(&self) -> &'a Value {
        self.value
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn error(&self, cause: impl Display) -> FieldError {
        FieldError::new(&self.path, cause)
    }

    /// An error in something further in.
    pub fn error_at(&self, path: &str, cause: impl Display) -> FieldError {
        self.child(path, &Value::Null).error(cause)
    }

    /// A key of this mapping; absent if the mapping itself is.
    pub fn get(&self, key: &str) -> Result<Self, FieldError> {
        Ok(self.child(
            key,
            self.mapping()?
                .and_then(|mapping| mapping.get(key))
                .unwrap_or(&Value::Null),
        ))
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, FieldError> {
        Ok(self
            .mapping()?
            .into_iter()
            .flatten()
            .map(|(key, value)| (&**key, self.child(key, value)))
            .collect())
    }

    /// The items of this list; none if it is absent.
    pub fn items(&self) -> Result<Vec<Self>, FieldError> {
        let items = self
            .typed("a list", Value::as_array)?
            .into_iter()
            .flatten()
            .enumerate();
        Ok(items
            .map(|(index, value)| Self {
                value,
                path: format!("{}[{index}]", self.path),
            })
            .collect())
    }

    pub fn text(&self) -> Result<Option<&'a str>, FieldError> {
        match self.value {
            Value::Bool(_) | Value::Number(_) => Err(self.error(format!(
                "must be a string, but reads as {}; put it in quotes",
                self.value
            ))),
            _ => self.typed("a string", Value::as_str),
        }
    }

    pub fn integer(&self) -> Result<Option<i64>, FieldError> {
        self.typed("a whole number", Value::as_i64)
    }

    pub fn boolean(&self) -> Result<Option<bool>, FieldError> {
        self.typed("true or false", Value::as_bool)
    }

    /// A string that must be there, read with `parse`.
    pub fn parse<T, E: Display>(&self, parse: impl FnOnce(&'a str) -> Result<T, E>) -> Result<T, FieldError> {
        parse(self.text()?.ok_or_else(|| self.error("is missing"))?).map_err(|cause| self.error(cause))
    }

    fn mapping(&self) -> Result<Option<&'a Map<String, Value>>, FieldError> {
        self.typed("a mapping", Value::as_object)
    }

    fn child(&self, key: &str, value: &'a Value) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            value,
            path: format!("{}{dot}{}", self.path, key.escape_debug()),
        }
    }

    fn typed<T>(
        &self,
        wanted: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, FieldError> {
        if self.is_absent() {
            return Ok(None);
        }
        read(self.value).map(Some).ok_or_else(|| {
            let found = match self.value {
                Value::Array(_) => "a list".into(),
                Value::Object(_) => "a mapping".into(),
                scalar => scalar.to_string(),
            };
            self.error(format!("must be {wanted}, not {found}"))
        })
    }
}
