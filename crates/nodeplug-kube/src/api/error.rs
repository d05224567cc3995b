//! The error of a request, classified by how the caller should retry.

use std::fmt;
use std::time::Duration;

use http::StatusCode;
use nodeplug_util::text::printable;

/// A request to the API server failed. The message is safe to print, and includes all causes.
///
/// ```
/// use nodeplug_kube::api::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Rejected, "pods is forbidden").context("list pods");
/// assert_eq!(error.to_string(), "cannot list pods: pods is forbidden");
/// assert!(!error.should_retry());
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// What the request was for, as a phrase that follows "cannot".
    action: Option<String>,
    status: Option<StatusCode>,
    retry_after: Option<Duration>,
    /// Whether the response exceeded the client's size limit.
    pub(super) is_too_large: bool,
}

/// The category of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The object was modified, created or deleted after it was read. Read it again before
    /// retrying.
    Conflict,
    /// Something that the request needs does not exist, such as the resource of a list.
    NotFound,
    /// Validation, admission or authorization rejected the request, so a retry would fail too.
    Rejected,
    /// The server responded with "429 Too Many Requests". See [`Error::retry_after`].
    Throttled,
    /// The server did not accept the credentials. A retry may succeed once they are renewed.
    Unauthorized,
    /// Any other failure, which may be transient. A write may have been stored despite the error.
    Unavailable,
}

impl Error {
    /// Creates an error. Control characters in the message are escaped.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: printable(&message.to_string()),
            action: None,
            status: None,
            retry_after: None,
            is_too_large: false,
        }
    }

    /// Creates the error for a 429 response. `pause` is how long the client must wait before it
    /// sends another request.
    pub fn throttled(pause: Duration) -> Self {
        let message = format!(
            "the API server is overloaded (429 Too Many Requests), and asks for a pause of {}s",
            pause.as_secs_f64().ceil()
        );
        Self {
            status: Some(StatusCode::TOO_MANY_REQUESTS),
            retry_after: Some(pause),
            ..Self::new(ErrorKind::Throttled, message)
        }
    }

    pub(crate) fn unavailable(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, reason)
    }

    pub(crate) fn malformed(reason: impl fmt::Display) -> Self {
        Self::unavailable(format!("the response is malformed: {reason}"))
    }

    pub(super) fn too_large(max_bytes: usize) -> Self {
        Self {
            is_too_large: true,
            ..Self::unavailable(format!(
                "the response is larger than {} MiB",
                max_bytes >> 20
            ))
        }
    }

    /// Classifies a failed response by its status code.
    pub(super) fn from_status(status: StatusCode, message: &str) -> Self {
        let error = match status {
            StatusCode::NOT_FOUND => Self::new(ErrorKind::NotFound, message),
            StatusCode::CONFLICT => Self::new(ErrorKind::Conflict, message),
            StatusCode::UNAUTHORIZED => Self::new(
                ErrorKind::Unauthorized,
                format!("the API server rejected the credentials ({message}); renew them"),
            ),
            StatusCode::BAD_REQUEST
            | StatusCode::FORBIDDEN
            | StatusCode::PAYLOAD_TOO_LARGE
            | StatusCode::UNPROCESSABLE_ENTITY => Self::new(ErrorKind::Rejected, message),
            _ => Self::unavailable(message),
        };
        Self {
            status: Some(status),
            ..error
        }
    }

    /// Records what the request was for, such as "list pods". The error then displays as
    /// "cannot `action`: `message`".
    #[must_use]
    pub fn context(mut self, action: impl Into<String>) -> Self {
        self.action = Some(printable(&action.into()));
        self
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns whether a later attempt may succeed without anyone changing the request or its
    /// permissions.
    pub fn should_retry(&self) -> bool {
        self.kind != ErrorKind::Rejected
    }

    /// Returns the message without the prefix that `Display` adds. It is usually the API server's
    /// own message.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns the HTTP status, or `None` if there was no usable response.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// Returns how long the API server has asked the client to wait before the next request.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = &self.message;
        match (&self.action, self.kind) {
            (Some(action), _) => write!(f, "cannot {action}: {message}"),
            (None, ErrorKind::Rejected) => write!(f, "the API server refused: {message}"),
            (None, ErrorKind::Unavailable) => {
                write!(f, "the API server is not available: {message}")
            }
            (None, _) => f.write_str(message),
        }
    }
}

impl std::error::Error for Error {}
