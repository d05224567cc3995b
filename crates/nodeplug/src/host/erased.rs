//! Type erasure for handlers and their instances.
//!
//! [`Handler`] has an associated type and `async` methods, so it cannot be a trait object. The two
//! traits in this module can be trait objects. Every call through them runs in
//! [`catch_panic_and_timeout`], so it can fail even if the handler's own method is infallible.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::guard::catch_panic_and_timeout;
use crate::handler::Handler;
use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;

/// The future of a call to a handler.
pub(super) type HandlerFuture<'a, T> = BoxFuture<'a, Result<T, HandlerError>>;

/// A [`Handler`] of any type.
pub(super) trait AnyHandler: Send + Sync {
    fn register(self: Arc<Self>, plugin: Plugin) -> HandlerFuture<'static, Box<dyn AnyInstance>>;
}

/// A handler's instance of any type, together with that handler.
pub(super) trait AnyInstance: Send + Sync {
    /// Returns the plugin if the host should monitor its endpoint.
    fn monitored_plugin(&self) -> Option<Plugin>;
    fn activate(&self) -> HandlerFuture<'_, ()>;
    fn suspend(&self) -> HandlerFuture<'_, ()>;
    fn deregister(self: Box<Self>, reason: Reason) -> HandlerFuture<'static, ()>;
}

struct HandlerInstance<H: Handler> {
    handler: Arc<H>,
    instance: H::Instance,
    monitored_plugin: Option<Plugin>,
}

impl<H: Handler> AnyHandler for H {
    fn register(self: Arc<Self>, plugin: Plugin) -> HandlerFuture<'static, Box<dyn AnyInstance>> {
        Box::pin(catch_panic_and_timeout(async move {
            // Call `has_grpc_endpoint` before `register`. If it panicked afterwards, the new
            // instance would be dropped without a call to `deregister`.
            let has_grpc_endpoint = self.has_grpc_endpoint();
            let instance = Handler::register(&*self, &plugin).await?;
            let erased: Box<dyn AnyInstance> = Box::new(HandlerInstance {
                handler: self,
                instance,
                monitored_plugin: has_grpc_endpoint.then_some(plugin),
            });
            Ok(erased)
        }))
    }
}

impl<H: Handler> AnyInstance for HandlerInstance<H> {
    fn monitored_plugin(&self) -> Option<Plugin> {
        self.monitored_plugin.clone()
    }

    fn activate(&self) -> HandlerFuture<'_, ()> {
        // Call the method inside the async block, so that a panic is also caught if it occurs
        // before the method returns its future.
        Box::pin(catch_panic_and_timeout(async {
            self.handler.activate(&self.instance).await
        }))
    }

    fn suspend(&self) -> HandlerFuture<'_, ()> {
        Box::pin(catch_panic_and_timeout(async {
            self.handler.suspend(&self.instance).await;
            Ok(())
        }))
    }

    fn deregister(self: Box<Self>, reason: Reason) -> HandlerFuture<'static, ()> {
        Box::pin(catch_panic_and_timeout(async move {
            self.handler.deregister(self.instance, reason).await;
            Ok(())
        }))
    }
}
