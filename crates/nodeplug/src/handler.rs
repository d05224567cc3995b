use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;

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
