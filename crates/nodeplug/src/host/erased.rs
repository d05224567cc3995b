//! Handlers of any type behind one interface, with a guard against their panics and hangs.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::{Handler, HandlerError, Plugin, Reason};

/// Leaves room for one call with the kubelet's longest deadline.
const DEADLINE: Duration = Duration::from_secs(150);

type Call<'a, T> = BoxFuture<'a, Result<T, HandlerError>>;

pub(super) trait AnyHandler: Send + Sync {
    fn register(self: Arc<Self>, plugin: Plugin) -> Call<'static, Box<dyn AnyInstance>>;
}

pub(super) trait AnyInstance: Send + Sync {
    /// The plugin, if its endpoint is to be watched.
    fn watched_endpoint(&self) -> Option<Plugin>;
    fn activate(&self) -> Call<'_, ()>;
    fn suspend(&self) -> Call<'_, ()>;
    fn deregister(self: Box<Self>, reason: Reason) -> Call<'static, ()>;
}

struct Instance<H: Handler> {
    handler: Arc<H>,
    instance: H::Instance,
    watched_endpoint: Option<Plugin>,
}

impl<H: Handler> AnyHandler for H {
    fn register(self: Arc<Self>, plugin: Plugin) -> Call<'static, Box<dyn AnyInstance>> {
        guarded(async move {
            let has_grpc_endpoint = self.has_grpc_endpoint();
            let instance = Handler::register(&*self, &plugin).await?;
            let watched_endpoint = has_grpc_endpoint.then_some(plugin);
            Ok(Box::new(Instance {
                handler: self,
                instance,
                watched_endpoint,
            }) as _)
        })
    }
}

impl<H: Handler> AnyInstance for Instance<H> {
    fn watched_endpoint(&self) -> Option<Plugin> {
        self.watched_endpoint.clone()
    }

    fn activate(&self) -> Call<'_, ()> {
        guarded(async { self.handler.activate(&self.instance).await })
    }

    fn suspend(&self) -> Call<'_, ()> {
        guarded(async { self.handler.suspend(&self.instance).map(Ok).await })
    }

    fn deregister(self: Box<Self>, reason: Reason) -> Call<'static, ()> {
        guarded(async move { self.handler.deregister(self.instance, reason).map(Ok).await })
    }
}

fn guarded<'a, T>(call: impl Future<Output = Result<T, HandlerError>> + Send + 'a) -> Call<'a, T> {
    Box::pin(async {
        match tokio::time::timeout(DEADLINE, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(result)) => result,
            Ok(Err(panic)) => {
                let text = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                Err(HandlerError::passing(format!(
                    "the handler panicked: {}",
                    text.unwrap_or("no message")
                )))
            }
            Err(_) => Err(HandlerError::passing(format!(
                "the handler did not finish within {DEADLINE:?}"
            ))),
        }
    })
}
