//! How a plugin says that a call has failed.

use std::fmt::Display;
use std::io;

use tonic::{Code, Status};

/// A call that has failed. Users read its message in the events of their pod.
///
/// The constructor chooses the gRPC code. A caller takes [`unavailable`](Self::unavailable),
/// [`aborted`](Self::aborted) and [`resource_exhausted`](Self::resource_exhausted) to mean that the
/// call may still be under way, and the others to mean that it is over.
///
/// ```
/// use nodeplug_sdk::Failure;
///
/// fn serial_number(disk: &str) -> Result<String, Failure> {
///     if disk.contains('/') {
///         return Err(Failure::invalid_argument(format!("{disk:?} names no disk")));
///     }
///     Ok(std::fs::read_to_string(format!("/sys/block/{disk}/serial"))?)
/// }
///
/// assert_eq!(serial_number("a/b").unwrap_err().to_string(), r#""a/b" names no disk"#);
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    code: Code,
    message: String,
}

impl Failure {
    /// The request is wrong, whatever the state of things.
    pub fn invalid_argument(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// The volume, the node or the device does not exist.
    pub fn not_found(message: impl Display) -> Self {
        Self::new(Code::NotFound, message)
    }

    /// It has been done before, but in a way that does not fit this request.
    pub fn already_exists(message: impl Display) -> Self {
        Self::new(Code::AlreadyExists, message)
    }

    /// Something else has to happen first, as when the volume is still in use.
    pub fn failed_precondition(message: impl Display) -> Self {
        Self::new(Code::FailedPrecondition, message)
    }

    /// The plugin or its credentials may not do it.
    pub fn permission_denied(message: impl Display) -> Self {
        Self::new(Code::PermissionDenied, message)
    }

    /// The size that is asked for is not offered.
    pub fn out_of_range(message: impl Display) -> Self {
        Self::new(Code::OutOfRange, message)
    }

    /// Space, a quota or a limit is used up.
    pub fn resource_exhausted(message: impl Display) -> Self {
        Self::new(Code::ResourceExhausted, message)
    }

    /// Another call for the same volume is under way.
    pub fn aborted(message: impl Display) -> Self {
        Self::new(Code::Aborted, message)
    }

    /// Something that the plugin depends on does not answer.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Code::Unavailable, message)
    }

    /// Anything else.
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

/// Every error of the system is [`internal`](Failure::internal). A missing file is seldom a missing
/// volume, and a caller that hears "not found" may give the volume up.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::internal(error)
    }
}
