//! Converts the mock's I/O errors into failures of a CSI call.

use std::io::{self, ErrorKind};
use std::path::Path;

use nodeplug_sdk::Failure;
use nodeplug_util::disk;

/// Runs the blocking part of a call on a blocking thread, and converts its error.
pub(super) async fn run_blocking<T: Send + 'static>(
    verb: &str,
    step: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    let error = match disk::spawn(step).await.flatten() {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let message = format!("cannot {verb} the volume: {error}");
    Err(match error.kind() {
        ErrorKind::PermissionDenied => {
            Failure::permission_denied(message + "; run the driver as root, or in a privileged pod")
        }
        ErrorKind::NotFound => Failure::not_found(message),
        ErrorKind::AlreadyExists => Failure::already_exists(message),
        ErrorKind::InvalidInput => Failure::failed_precondition(message),
        _ => Failure::internal(message),
    })
}

/// Adds the path to an error.
pub(super) fn error_with_path(path: &Path, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
