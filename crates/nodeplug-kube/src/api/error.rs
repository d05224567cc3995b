//! How a request ends badly, in the terms that decide when to make the next.

use std::time::Duration;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum ApiError {
    /// The object has been changed, made or deleted since it was read. The message is shown only
    /// when that has happened several times in a row.
    #[error("the Node or the CSINode keeps changing")]
    Conflict,
    /// Validation, admission or authorisation said no, and will say so again.
    #[error("the API server refused: {0}")]
    Rejected(String),
    /// The server has answered "429 Too Many Requests", and wants no request for this long.
    #[error("the API server is overloaded (429 Too Many Requests), and asks for a pause of {}s", .0.as_secs_f64().ceil())]
    Throttled(Duration),
    /// Anything that may pass. A write may have been stored all the same.
    #[error("{0}")]
    Unavailable(String),
}
