//! Why a plugin cannot go on serving.

use std::io;
use std::path::PathBuf;

use nodeplug_wire::BindError;

/// Why a plugin cannot go on serving.
///
/// A host that is missing or that refuses is no error: see [`Status`](crate::Status).
///
/// ```no_run
/// use nodeplug_sdk::{Error, Registration};
///
/// # async fn example(registration: Registration) {
/// match registration.run("/registration", std::future::pending()).await {
///     Ok(()) => {}
///     Err(Error::Bind(error)) => eprintln!("is /registration mounted? {}", error.io_error()),
///     Err(error) => eprintln!("{error}"),
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The socket's name would lead out of its directory, or hide the socket from the host.
    #[error(
        "{0:?} cannot name a socket: it may not be empty, start with '.', contain '/' or be kubelet.sock"
    )]
    SocketName(String),
    /// The socket could not be bound.
    #[error(transparent)]
    Bind(#[from] BindError),
    /// The socket could not be removed at shutdown.
    #[error("cannot remove {}", .0.display())]
    Remove(PathBuf, #[source] io::Error),
}
