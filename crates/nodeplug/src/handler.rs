//! The trait that a type of plugin implements.

use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;

/// Takes care of the plugins of one type.
///
/// To add a type, implement this trait and pass it to
/// [`HostBuilder::handler`](crate::HostBuilder::handler), with the string that such plugins give as
/// their `type` in `GetInfo`.
///
/// # The order of calls
///
/// Each socket that is registered is an *instance*. A name can have several at once, as in a
/// rolling update. The newest live one is *active*, and the others stand by.
///
/// | What happens                           | The handler's calls                                 |
/// | -------------------------------------- | --------------------------------------------------- |
/// | A plugin appears                       | `register(a)`, `activate(a)`                        |
/// | It crashes, and its socket stays       | `suspend(a)`                                        |
/// | It answers again                       | `activate(a)`                                       |
/// | Another socket takes its endpoint      | `activate(a)`                                       |
/// | A newer one of its name appears        | `register(b)`, `activate(b)`, and none for `a`      |
/// | The newer one's socket is removed      | `activate(a)`, `deregister(b)`                      |
/// | A new socket takes the path of `a`     | `register(c)`, `activate(c)`, `deregister(a)`       |
/// | The last socket of the name is removed | `deregister(c)`                                     |
///
/// Calls for one name never overlap; calls for different names do. They run on the host's Tokio
/// runtime, and must not block it.
///
/// A call that panics, or takes over 150 s, fails that plugin alone, and its future is dropped.
/// When the host stops, calls in flight and all instances are dropped, and nothing is deregistered.
///
/// # Example
///
/// A table of the endpoint that serves each name. The program keeps a clone, to read it.
///
/// ```no_run
/// use std::collections::HashMap;
/// use std::sync::Arc;
///
/// use nodeplug::{Handler, HandlerError, Host, Plugin, Reason};
/// use tokio::sync::Mutex;
///
/// #[derive(Clone, Default)]
/// struct Loggers {
///     active: Arc<Mutex<HashMap<String, Plugin>>>,
/// }
///
/// impl Handler for Loggers {
///     type Instance = Plugin;
///
///     async fn register(&self, plugin: &Plugin) -> Result<Plugin, HandlerError> {
///         if !plugin.versions().iter().any(|version| version == "v1") {
///             return Err(HandlerError::refused("a logger must support v1"));
///         }
///         Ok(plugin.clone())
///     }
///
///     async fn activate(&self, plugin: &Plugin) -> Result<(), HandlerError> {
///         let mut active = self.active.lock().await;
///         active.insert(plugin.name().to_owned(), plugin.clone());
///         Ok(())
///     }
///
///     async fn deregister(&self, plugin: Plugin, _: Reason) {
///         // Another instance may have taken over the name, and must keep it.
///         let mut active = self.active.lock().await;
///         active.retain(|_, serving| serving.generation() != plugin.generation());
///     }
/// }
///
/// # async fn example() -> Result<(), nodeplug::BuildError> {
/// let loggers = Loggers::default();
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .handler("LoggerPlugin", loggers.clone())
///     .build()?;
/// tokio::spawn(host.run(std::future::pending()));
///
/// if let Some(logger) = loggers.active.lock().await.get("logs.example.com") {
///     println!("send logs to {:?}", logger.endpoint());
/// }
/// # Ok(())
/// # }
/// ```
pub trait Handler: Send + Sync + 'static {
    /// What the handler keeps for one registered socket, such as a client for its endpoint.
    type Instance: Send + Sync + 'static;

    /// Checks a plugin and gets ready to serve it, without yet displacing another instance of its
    /// name.
    ///
    /// The future is dropped if the plugin's socket goes meanwhile. That of a retry is also dropped
    /// when another instance of the name needs a call, and the retry is then made again.
    ///
    /// # Errors
    ///
    /// The constructor of the [`HandlerError`] decides what the plugin is told. Whichever it is,
    /// the host tries again, and does not call `deregister` for the attempt that failed.
    fn register(
        &self,
        plugin: &Plugin,
    ) -> impl Future<Output = Result<Self::Instance, HandlerError>> + Send;

    /// Lets this instance serve its name: it is the first, a newer one, a fallback, back after
    /// [`suspend`](Self::suspend), or has a new process behind its endpoint. The default does
    /// nothing.
    ///
    /// # Errors
    ///
    /// An error must leave the instance that served before in place. After a refusal this instance
    /// is deregistered; after any other error the call is repeated.
    fn activate(
        &self,
        instance: &Self::Instance,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send {
        let _ = instance;
        async { Ok(()) }
    }

    /// Says that the active instance has become unreachable, and that no other can take over. The
    /// default does nothing.
    fn suspend(&self, instance: &Self::Instance) -> impl Future<Output = ()> + Send {
        let _ = instance;
        async {}
    }

    /// Lets an instance go, once for each successful `register`.
    ///
    /// If another instance can serve the name, it has been activated by then.
    fn deregister(
        &self,
        instance: Self::Instance,
        reason: Reason,
    ) -> impl Future<Output = ()> + Send;

    /// Whether endpoints of this type are gRPC sockets, which the host then monitors to notice a
    /// crash. The default is `true`.
    ///
    /// Return `false` if they speak anything else, or such plugins count as unreachable. The
    /// registration socket is monitored either way.
    fn has_grpc_endpoint(&self) -> bool {
        true
    }
}
