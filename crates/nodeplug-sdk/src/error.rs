//! The errors that stop a plugin from serving.

use std::io;
use std::path::PathBuf;

use nodeplug_wire::BindError;

/// An error that stops a plugin from serving.
///
/// A host that is not running, or that rejects the plugin, does not cause an error.
/// [`Status`](crate::Status) reports those states.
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
    /// The socket name is invalid: it would escape the directory, or the host would not find the
    /// socket.
    #[error(
        "{0:?} is not a valid socket name: it must not be empty, start with '.', contain '/' or \
         be kubelet.sock"
    )]
    SocketName(String),
    /// The socket could not be bound.
    #[error(transparent)]
    Bind(#[from] BindError),
    /// The socket could not be removed at shutdown.
    #[error("cannot remove {}", .0.display())]
    Remove(PathBuf, #[source] io::Error),
}
