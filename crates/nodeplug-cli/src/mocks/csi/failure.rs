//! Turns what goes wrong in the mock into a gRPC status.

use std::io::{self, ErrorKind};
use std::path::Path;

use nodeplug_wire::disk;
use tonic::{Response, Result, Status};

/// Runs the part of a call that blocks, and gives its response.
pub(super) async fn on_disk<T: Send + 'static>(
    verb: &str,
    step: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<Response<T>> {
    let error = match disk::spawn(step).await.flatten() {
        Ok(response) => return Ok(Response::new(response)),
        Err(error) => error,
    };
    let message = format!("cannot {verb} the volume: {error}");
    Err(match error.kind() {
        ErrorKind::PermissionDenied => {
            Status::permission_denied(message + "; run the driver as root, or privileged")
        }
        ErrorKind::NotFound => Status::not_found(message),
        ErrorKind::AlreadyExists => Status::already_exists(message),
        ErrorKind::InvalidInput => Status::failed_precondition(message),
        _ => Status::internal(message),
    })
}

/// Refuses a request that lacks a field.
pub(super) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Status::invalid_argument(format!("{name} is missing")))
}

/// Adds the path to an error.
pub(super) fn at(path: &Path, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
