//! How a handler says that it did not take a plugin.

use std::error::Error;

type BoxError = Box<dyn Error + Send + Sync>;

/// Why a handler did not take a plugin. Whatever the reason, the host tries again.
///
/// The constructor decides what the plugin is told. The message and `source()` are those of the
/// error inside.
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

/// What kind of failure a step of registration met. It decides the plugin's state, its retry and
/// what it is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// A socket is there, but its process is dead or has not called `listen` yet.
    NoListener,
    /// A socket is not there.
    Missing,
    /// The socket serves no registration API.
    NotAPlugin,
    /// See [`HandlerError::refused`].
    Refused,
    /// See [`HandlerError::passing`].
    Passing,
    /// See [`HandlerError::waiting`].
    Waiting,
}

impl HandlerError {
    /// The plugin or its configuration is at fault. The plugin is told at once.
    pub fn refused(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Refused, error)
    }

    /// The plugin failed in a way that may pass. It is told only after 2 minutes, since
    /// node-driver-registrar exits on hearing of a failure.
    pub fn passing(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Passing, error)
    }

    /// Something other than the plugin is not ready, such as the cluster. The plugin stays pending,
    /// is never told, and is tried again within a second.
    pub fn waiting(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Waiting, error)
    }

    /// The error inside. Where a built-in handler's call to the plugin failed, it is a
    /// [`CallError`](crate::CallError).
    ///
    /// ```
    /// use nodeplug::{CallError, CallErrorKind, HandlerError};
    ///
    /// fn is_timeout(error: &HandlerError) -> bool {
    ///     let call = error.get_ref().downcast_ref::<CallError>();
    ///     call.is_some_and(|call| call.kind() == CallErrorKind::TimedOut)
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
        // The error inside is this one's message, so a chain would print it twice if it were the
        // source too.
        self.error.source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_has_each_cause_once() {
        #[derive(Debug, thiserror::Error)]
        #[error("outer")]
        struct Outer(#[source] std::io::Error);

        let error = HandlerError::refused(Outer(std::io::Error::other("inner")));
        let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let messages: Vec<_> = chain.map(ToString::to_string).collect();
        assert_eq!(messages, ["outer", "inner"]);
    }
}
