//! The error that a handler returns when it does not accept a plugin.

use std::error::Error;

type BoxError = Box<dyn Error + Send + Sync>;

/// The reason why a handler did not accept a plugin. The host retries after every kind of error.
///
/// The choice of constructor determines whether and when the plugin is notified. The message and
/// `source()` are those of the wrapped error.
///
/// ```
/// use nodeplug::{HandlerError, Plugin};
///
/// fn check_version(plugin: &Plugin) -> Result<(), HandlerError> {
///     if plugin.versions().iter().any(|version| version == "v1") {
///         return Ok(());
///     }
///     Err(HandlerError::refused("a logger must support v1"))
/// }
/// ```
#[derive(Debug)]
pub struct HandlerError {
    pub(crate) kind: FailureKind,
    error: BoxError,
}

/// The kind of failure in a registration step. It determines the plugin's state, the retry delay,
/// and when the plugin is notified.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// The socket file exists, but its process is dead or has not called `listen` yet.
    NoListener,
    /// The socket file does not exist.
    Missing,
    /// The socket does not serve the registration API.
    NotAPlugin,
    /// See [`HandlerError::refused`].
    Refused,
    /// See [`HandlerError::passing`].
    Transient,
    /// See [`HandlerError::waiting`].
    Waiting,
}

impl HandlerError {
    /// Creates an error for an invalid or misconfigured plugin. The plugin is notified immediately.
    pub fn refused(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Refused, error)
    }

    /// Creates an error for a transient failure. The plugin is notified only after 2 minutes of
    /// failures, because node-driver-registrar exits when it is notified of a failure.
    pub fn passing(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Transient, error)
    }

    /// Creates an error for an external dependency that is not ready, such as the cluster. The
    /// plugin stays pending and is not notified, and the host retries within a second.
    pub fn waiting(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Waiting, error)
    }

    /// Returns the wrapped error. If a built-in handler's call to the plugin failed, this is a
    /// [`CallError`](crate::CallError).
    ///
    /// ```
    /// use nodeplug::{CallError, ErrorKind, HandlerError};
    ///
    /// fn is_timeout(error: &HandlerError) -> bool {
    ///     let call = error.get_ref().downcast_ref::<CallError>();
    ///     call.is_some_and(|call| call.kind() == ErrorKind::TimedOut)
    /// }
    /// assert!(!is_timeout(&HandlerError::refused("no such version")));
    /// ```
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.error
    }

    pub(crate) fn new(kind: FailureKind, error: impl Into<BoxError>) -> Self {
        Self {
            kind,
            error: error.into(),
        }
    }
}

impl std::fmt::Display for HandlerError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(f)
    }
}

impl Error for HandlerError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        // `Display` already prints the wrapped error. Returning it as the source too would print it
        // twice in an error chain.
        self.error.source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_chain_lists_each_cause_once() {
        #[derive(Debug, thiserror::Error)]
        #[error("outer")]
        struct Outer(#[source] std::io::Error);

        let error = HandlerError::refused(Outer(std::io::Error::other("inner")));
        let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let messages: Vec<_> = chain.map(ToString::to_string).collect();
        assert_eq!(messages, ["outer", "inner"]);
    }
}
