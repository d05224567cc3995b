//! The error that a plugin returns from a call.

use std::fmt::Display;
use std::io;

use tonic::{Code, Status};

/// The error that a plugin returns from a call. Users see its message in their pod's events.
///
/// The constructor determines the gRPC status code. Callers assume that the operation may still be
/// in progress after [`unavailable`](Self::unavailable), [`aborted`](Self::aborted) and
/// [`resource_exhausted`](Self::resource_exhausted), and that it has finished after any other code.
///
/// ```
/// use nodeplug_sdk::Failure;
///
/// fn serial_number(disk: &str) -> Result<String, Failure> {
///     if disk.contains('/') {
///         return Err(Failure::invalid_argument(format!("{disk:?} is not a disk")));
///     }
///     Ok(std::fs::read_to_string(format!("/sys/block/{disk}/serial"))?)
/// }
///
/// assert_eq!(serial_number("a/b").unwrap_err().to_string(), r#""a/b" is not a disk"#);
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    code: Code,
    message: String,
}

impl Failure {
    /// The request is invalid, regardless of the system's state.
    pub fn invalid_argument(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// The volume, the node or the device does not exist.
    pub fn not_found(message: impl Display) -> Self {
        Self::new(Code::NotFound, message)
    }

    /// The volume or mount already exists, but is incompatible with this request.
    pub fn already_exists(message: impl Display) -> Self {
        Self::new(Code::AlreadyExists, message)
    }

    /// The system is not in the required state, for example because the volume is still in use.
    pub fn failed_precondition(message: impl Display) -> Self {
        Self::new(Code::FailedPrecondition, message)
    }

    /// The plugin or its credentials lack the required permission.
    pub fn permission_denied(message: impl Display) -> Self {
        Self::new(Code::PermissionDenied, message)
    }

    /// The requested size is not supported.
    pub fn out_of_range(message: impl Display) -> Self {
        Self::new(Code::OutOfRange, message)
    }

    /// Storage space, a quota or a limit is exhausted.
    pub fn resource_exhausted(message: impl Display) -> Self {
        Self::new(Code::ResourceExhausted, message)
    }

    /// Another operation on the same volume is in progress.
    pub fn aborted(message: impl Display) -> Self {
        Self::new(Code::Aborted, message)
    }

    /// A service that the plugin depends on is not responding.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Code::Unavailable, message)
    }

    /// Any other error.
    pub fn internal(message: impl Display) -> Self {
        Self::new(Code::Internal, message)
    }

    pub(crate) fn unimplemented(method: &str) -> Self {
        let message = format!("the driver does not implement {method}");
        Self::new(Code::Unimplemented, message)
    }

    fn new(code: Code, message: impl Display) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }

    pub(crate) fn into_status(self) -> Status {
        Status::new(self.code, self.message)
    }
}

/// Converts every I/O error to [`internal`](Failure::internal), including `NotFound`. A missing
/// file rarely means that the volume is missing, and a caller that receives `NOT_FOUND` may give up
/// on the volume.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::internal(error)
    }
}
