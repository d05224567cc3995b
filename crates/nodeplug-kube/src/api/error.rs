//! Request errors, classified by how the caller should retry.

use std::time::Duration;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum ApiError {
    /// The object was modified, created or deleted after it was read. The message is shown only
    /// after several conflicts in a row.
    #[error("the Node or the CSINode keeps changing")]
    Conflict,
    /// Validation, admission or authorisation rejected the request, so a retry would fail too.
    #[error("the API server refused: {0}")]
    Rejected(String),
    /// The server responded with "429 Too Many Requests". No request may be sent for this long.
    #[error("the API server is overloaded (429 Too Many Requests), and asks for a pause of {}s", .0.as_secs_f64().ceil())]
    Throttled(Duration),
    /// Any failure that may be transient. A write may have been stored despite the error.
    #[error("{0}")]
    Unavailable(String),
}
