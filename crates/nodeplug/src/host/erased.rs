//! Type erasure for handlers and their instances.
//!
//! [`Handler`] has an associated type and `async` methods, so it cannot be a trait object. The two
//! traits in this module can be trait objects. Every call through them is [`guarded`], so it can
//! fail even if the handler's own method is infallible.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::guard::guarded;
use crate::handler::Handler;
use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;

/// The future of a call to a handler.
pub(super) type Call<'a, T> = BoxFuture<'a, Result<T, HandlerError>>;

/// A [`Handler`] of any type.
pub(super) trait AnyHandler: Send + Sync {
    fn register(self: Arc<Self>, plugin: Plugin) -> Call<'static, Box<dyn AnyInstance>>;
}

/// A handler's instance of any type, together with that handler.
pub(super) trait AnyInstance: Send + Sync {
    /// Returns the plugin if the host should monitor its endpoint.
    fn monitored_endpoint(&self) -> Option<Plugin>;
    fn activate(&self) -> Call<'_, ()>;
    fn suspend(&self) -> Call<'_, ()>;
    fn deregister(self: Box<Self>, reason: Reason) -> Call<'static, ()>;
}

struct Instance<H: Handler> {
    handler: Arc<H>,
    instance: H::Instance,
    monitored_endpoint: Option<Plugin>,
}

impl<H: Handler> AnyHandler for H {
    fn register(self: Arc<Self>, plugin: Plugin) -> Call<'static, Box<dyn AnyInstance>> {
        Box::pin(guarded(async move {
            // Call this first, because a panic after `register` would lose the instance.
            let has_grpc_endpoint = self.has_grpc_endpoint();
            let instance = Handler::register(&*self, &plugin).await?;
            let erased: Box<dyn AnyInstance> = Box::new(Instance {
                handler: self,
                instance,
                monitored_endpoint: has_grpc_endpoint.then_some(plugin),
            });
            Ok(erased)
        }))
    }
}

impl<H: Handler> AnyInstance for Instance<H> {
    fn monitored_endpoint(&self) -> Option<Plugin> {
        self.monitored_endpoint.clone()
    }

    fn activate(&self) -> Call<'_, ()> {
        // Call the method inside the async block, so that the guard also catches a panic that
        // occurs before the method returns its future.
        Box::pin(guarded(async {
            self.handler.activate(&self.instance).await
        }))
    }

    fn suspend(&self) -> Call<'_, ()> {
        Box::pin(guarded(async {
            self.handler.suspend(&self.instance).await;
            Ok(())
        }))
    }

    fn deregister(self: Box<Self>, reason: Reason) -> Call<'static, ()> {
        Box::pin(guarded(async move {
            self.handler.deregister(self.instance, reason).await;
            Ok(())
        }))
    }
}
