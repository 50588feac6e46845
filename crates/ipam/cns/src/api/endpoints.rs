//! The routes through which the stateless `azure-vnet` keeps its state with us.

use axum::http::Method;
use serde_json::json;

use super::reply::{Rejection, Reply};
use super::{ApiError, Backend, Code, Options, Update};
use crate::go::JsonError;
use crate::is_id;
use crate::state::UpdateError;

pub(super) async fn answer(
    backend: &impl Backend,
    options: Options,
    method: &Method,
    id: &str,
    body: &[u8],
) -> Result<Reply, Rejection> {
    let refuse = |code, message: &str| Reply::bare(Err(ApiError::new(code, message)));
    if !options.manage_endpoint_state {
        // The code is only at the top level, where a GET's caller does not look, so its DEL goes on to
        // release the address.
        return Ok(refuse(
            Code::Unexpected,
            "endpoints are kept only with ManageEndpointState",
        ));
    }
    let missing = ApiError::new(
        Code::NotFound,
        format!("endpoint state could not be found for {id:?}"),
    );
    Ok(match *method {
        Method::GET => {
            let found = backend.endpoint(id.into()).await;
            let error = found.is_none().then_some(missing);
            Reply::new(
                error,
                |status| json!({"response": status, "endpointInfo": found.unwrap_or_default()}),
            )
        }
        Method::PATCH if id.is_empty() || !is_id(id) => {
            refuse(Code::InvalidRequest, "the path does not end in a container's ID")
        }
        Method::PATCH => match Update::parse(body) {
            Ok(update) => Reply::bare(backend.update_endpoint(id.into(), update).await),
            // A body that is not JSON gets an HTTP error, as on every route.
            Err(UpdateError::Json(error @ JsonError::Syntax(_))) => return Err(error.into()),
            Err(error) => refuse(Code::InvalidRequest, &error.to_string()),
        },
        Method::DELETE => {
            let deleted = backend.delete_endpoint(id.into()).await;
            Reply::bare(deleted.and_then(|found| found.then_some(()).ok_or(missing)))
        }
        _ => refuse(Code::UnsupportedVerb, "an endpoint takes GET, PATCH or DELETE"),
    })
}
