//! The trait that adds support for one type of plugin.

use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;

/// Handles the registration and deregistration of the plugins of one type.
///
/// To add a type, implement this trait and pass it to
/// [`HostBuilder::handler`](crate::HostBuilder::handler), together with the string that plugins of
/// the new type return as their `type` in `GetInfo`.
///
/// # The order of calls
///
/// Each registered socket is an *instance*. One plugin name can have several instances at the same
/// time, for example during a rolling update. The newest reachable instance is *active*, and the
/// others are on standby.
///
/// | Event                                       | Calls to the handler                           |
/// | ------------------------------------------- | ---------------------------------------------- |
/// | Plugin `a` appears                          | `register(a)`, `activate(a)`                   |
/// | `a` crashes, and its socket file remains    | `suspend(a)`                                   |
/// | `a` responds again                          | `activate(a)`                                  |
/// | The endpoint socket of `a` is replaced      | `activate(a)`                                  |
/// | A newer instance `b` of the name appears    | `register(b)`, `activate(b)` (no call for `a`) |
/// | The socket of `b` is removed                | `activate(a)`, `deregister(b)`                 |
/// | A new socket `c` replaces the socket of `a` | `register(c)`, `activate(c)`, `deregister(a)`  |
/// | The last socket of the name is removed      | `deregister(c)`                                |
///
/// Calls for one name never overlap, but calls for different names run concurrently. All calls run
/// on the host's Tokio runtime, and must not block it.
///
/// If a call panics or takes longer than 150 s, its future is dropped and only that plugin fails.
/// When the host stops, it drops the calls in flight and all instances without calling
/// `deregister`.
///
/// # Example
///
/// This handler keeps a map from each name to its active plugin. The program keeps a clone of the
/// handler to read the map.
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
    /// The state that the handler keeps for one registered socket, such as a client for its
    /// endpoint.
    type Instance: Send + Sync + 'static;

    /// Validates a plugin and prepares to use it. This must not yet displace another instance of
    /// the same name.
    ///
    /// The future is dropped if the plugin's socket is removed during the call. If the call is a
    /// retry, its future is also dropped when the host needs to call the handler for another
    /// instance of the same name. The host repeats the retry afterwards.
    ///
    /// # Errors
    ///
    /// What the host reports to the plugin depends on which [`HandlerError`] constructor created
    /// the error. The host retries after every kind of error, and does not call `deregister` for a
    /// failed attempt.
    fn register(
        &self,
        plugin: &Plugin,
    ) -> impl Future<Output = Result<Self::Instance, HandlerError>> + Send;

    /// Makes this instance the active one for its name. The default implementation does nothing.
    ///
    /// The host calls this for the first instance of a name, for a newer instance, and for a
    /// standby that takes over. It calls this again when an instance recovers after
    /// [`suspend`](Self::suspend), or when a new process serves the instance's endpoint.
    ///
    /// # Errors
    ///
    /// On error, the handler must leave the previously active instance in place. If the error is a
    /// [refusal](HandlerError::refused), the host deregisters this instance. After any other error,
    /// the host retries the call.
    fn activate(
        &self,
        instance: &Self::Instance,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send {
        let _ = instance;
        async { Ok(()) }
    }

    /// Called when the active instance has become unreachable and no other instance can take over.
    /// The default implementation does nothing.
    fn suspend(&self, instance: &Self::Instance) -> impl Future<Output = ()> + Send {
        let _ = instance;
        async {}
    }

    /// Releases an instance. The host calls this once for each successful `register`.
    ///
    /// If another instance can take over the name, the host activates that instance before this
    /// call.
    fn deregister(
        &self,
        instance: Self::Instance,
        reason: Reason,
    ) -> impl Future<Output = ()> + Send;

    /// Returns whether the endpoints of this type serve gRPC. If they do, the host monitors them to
    /// detect a crash. The default is `true`.
    ///
    /// Return `false` if the endpoints use another protocol. Otherwise the host will consider the
    /// plugins unreachable. The registration socket is monitored in both cases.
    fn has_grpc_endpoint(&self) -> bool {
        true
    }
}
