use std::error::Error;
use std::io::ErrorKind;

use nodeplug_wire::DialError;
use nodeplug_wire::call::CallError;

type BoxError = Box<dyn Error + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A socket is there, but its process is dead or has not called `listen` yet.
    NoListener,
    /// A socket is not there.
    Missing,
    NotAPlugin,
    Refused,
    Passing,
    Waiting,
}

/// Why a handler did not take a plugin. Whatever the reason, the host tries again.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct HandlerError {
    pub(crate) cause: Cause,
    #[source]
    error: BoxError,
}

impl HandlerError {
    /// The plugin or its configuration is at fault. The plugin is told at once.
    pub fn refused(error: impl Into<BoxError>) -> Self {
        Self {
            cause: Cause::Refused,
            error: error.into(),
        }
    }

    /// The plugin failed in a way that may pass. It is told only after 2 minutes, since upstream's registrar exits on
    /// hearing of a failure.
    pub fn passing(error: impl Into<BoxError>) -> Self {
        Self {
            cause: Cause::Passing,
            error: error.into(),
        }
    }

    /// Something other than the plugin is not ready, such as the cluster. The plugin stays pending, is never told,
    /// and is tried again within a second.
    pub fn waiting(error: impl Into<BoxError>) -> Self {
        Self {
            cause: Cause::Waiting,
            error: error.into(),
        }
    }

    pub(crate) fn dial(error: DialError) -> Self {
        let cause = match error.io_error() {
            error if error.kind() == ErrorKind::ConnectionRefused => Cause::NoListener,
            error if error.kind() == ErrorKind::NotFound => Cause::Missing,
            error => match rustix::io::Errno::from_io_error(error) {
                Some(rustix::io::Errno::PROTOTYPE) => Cause::NotAPlugin,
                // Our own lack of descriptors is not the plugin's fault.
                Some(rustix::io::Errno::MFILE | rustix::io::Errno::NFILE) => Cause::Waiting,
                _ => Cause::Passing,
            },
        };
        Self {
            cause,
            error: error.into(),
        }
    }

    /// A call that is not implemented never will be; any other failure may pass.
    pub(crate) fn call(error: CallError) -> Self {
        if error.is_unimplemented() {
            Self::refused(error)
        } else {
            Self::passing(error)
        }
    }

    pub(crate) fn with_cause(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }
}
