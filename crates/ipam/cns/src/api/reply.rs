//! Azure's codes, and how a reply carries one.

use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::go::JsonError;

/// An error reply. The plugins show only its message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    pub message: String,
}

impl ApiError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    NotFound = 14,
    UnsupportedVerb = 21,
    InvalidRequest = 23,
    AllocationFailed = 32,
    NoContext = 33,
    BadContext = 34,
    Unexpected = 99,
}

impl Code {
    /// Returns the name that CNS uses in a header and in a metric label.
    pub fn name(self) -> &'static str {
        match self {
            Self::NotFound => "NotFound",
            Self::UnsupportedVerb => "UnsupportedVerb",
            Self::InvalidRequest => "InvalidRequest",
            Self::AllocationFailed => "FailedToAllocateIpConfig",
            Self::NoContext => "EmptyOrchestratorContext",
            Self::BadContext => "UnsupportedOrchestratorContext",
            Self::Unexpected => "UnexpectedError",
        }
    }
}

/// A reply with status 200, whether or not it carries an error.
pub(super) struct Reply {
    error: Option<ApiError>,
    body: Value,
}

impl Reply {
    /// `place` is handed `{"ReturnCode", "Message"}`, which each route has in a different place.
    pub fn new(error: Option<ApiError>, place: impl FnOnce(Value) -> Value) -> Self {
        let (code, message) = error
            .as_ref()
            .map_or((0, ""), |it| (it.code as u8, it.message.as_str()));
        Self {
            body: place(json!({"ReturnCode": code, "Message": message})),
            error,
        }
    }

    /// Builds a reply with the code at the top level, and nothing else.
    pub fn bare(outcome: Result<(), ApiError>) -> Self {
        Self::new(outcome.err(), |status| status)
    }

    pub fn code_name(&self) -> &'static str {
        self.error.as_ref().map_or("Success", |error| error.code.name())
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let headers = [
            (header::CONTENT_TYPE, "application/json; charset=UTF-8"),
            (HeaderName::from_static("cns_return_code"), self.code_name()),
        ];
        (headers, format!("{}\n", self.body)).into_response()
    }
}

/// A request that could not be read, answered in plain text.
pub(super) struct Rejection(pub StatusCode, pub String);

impl From<JsonError> for Rejection {
    fn from(error: JsonError) -> Self {
        Self(StatusCode::BAD_REQUEST, error.to_string())
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        (self.0, format!("the request cannot be read: {}\n", self.1)).into_response()
    }
}
