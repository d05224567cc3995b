use std::error::Error;
use std::io::ErrorKind;

use nodeplug_wire::DialError;
use nodeplug_wire::call::CallError;

use crate::Plugin;
use crate::lifecycle::Cause;

type BoxError = Box<dyn Error + Send + Sync>;

/// Takes care of the plugins of one type.
///
/// A name can have several instances at once, as in a rolling update. Each is registered, and the newest live one is
/// activated. Calls for one name never overlap; calls for different names do.
///
/// A call that panics, or takes over 150 s, fails that plugin alone. When the host stops, calls in flight and all
/// instances are dropped, and nothing is deregistered.
pub trait Handler: Send + Sync + 'static {
    /// What the handler keeps for one registered socket.
    type Instance: Send + Sync + 'static;

    /// Checks a plugin and gets ready to serve it, without yet displacing another instance of its name.
    ///
    /// The future is dropped if the plugin's socket goes meanwhile.
    fn register(
        &self,
        plugin: &Plugin,
    ) -> impl Future<Output = Result<Self::Instance, HandlerError>> + Send;

    /// Lets this instance serve its name: it is the first, a newer one, a fallback, or back after [`suspend`].
    ///
    /// An error must leave the instance that served before in place. After a refusal this instance is deregistered;
    /// after any other error the call is repeated.
    ///
    /// [`suspend`]: Handler::suspend
    fn activate(
        &self,
        instance: &Self::Instance,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send {
        let _ = instance;
        async { Ok(()) }
    }

    /// Says that the active instance has become unreachable, and that no other can take over.
    fn suspend(&self, instance: &Self::Instance) -> impl Future<Output = ()> + Send {
        let _ = instance;
        async {}
    }

    /// Lets an instance go, once for each successful `register`. A fallback has been activated by then.
    fn deregister(
        &self,
        instance: Self::Instance,
        reason: Reason,
    ) -> impl Future<Output = ()> + Send;

    /// Whether endpoints of this type are gRPC sockets, which the host then watches to notice a crash.
    fn has_grpc_endpoint(&self) -> bool {
        true
    }
}

/// Why an instance is deregistered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Its socket was removed.
    Removed,
    /// Another socket took its path.
    Replaced,
    /// The handler refused to activate it. The host will register it again.
    Refused,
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
