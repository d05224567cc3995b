//! The response to a request that has failed.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use nodeplug_util::text::with_causes;

/// An error and its causes, formatted as the line that the client prints.
pub(super) struct ApiError(pub(super) String);

impl<E: std::error::Error + 'static> From<E> for ApiError {
    fn from(error: E) -> Self {
        Self(with_causes(&error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (StatusCode::CONFLICT, self.0).into_response()
    }
}
