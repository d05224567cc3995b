//! The [`Plugin`] that is passed to a handler, its connections, and the errors of calls to it.

mod call_error;
mod deadline;
mod revocation;
mod shared_client;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use call_error::CallError;
use nodeplug_wire::client::{self, Client};
use revocation::Revocation;
pub(crate) use shared_client::SharedClient;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::model::{Generation, HandlerError, Info};

/// A plugin as described by its `GetInfo` reply. A [`Handler`](crate::Handler) validates it, and
/// may keep it.
///
/// Clones are cheap. The strings come straight from the plugin, so validate them before use and
/// escape them before printing.
///
/// ```
/// use std::path::PathBuf;
///
/// use nodeplug::{HandlerError, Plugin};
///
/// fn checked_endpoint(plugin: &Plugin) -> Result<PathBuf, HandlerError> {
///     if !plugin.endpoint().is_absolute() {
///         let reason = format!("the endpoint of {:?} is not absolute", plugin.name());
///         return Err(HandlerError::refused(reason));
///     }
///     Ok(plugin.endpoint().to_owned())
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Plugin {
    generation: Generation,
    /// The number of earlier calls to the handler's `register` for this generation.
    attempt: u32,
    info: Arc<Info>,
    /// The client for the registration socket.
    socket: Arc<SharedClient>,
    /// The client for the endpoint. It is the same client as `socket`, unless the plugin reported a
    /// separate endpoint.
    endpoint: Arc<SharedClient>,
    revocation: Revocation,
    /// Whether the replies that the plugin sent during the handler's `register` may be out of date.
    is_outdated: Arc<AtomicBool>,
    /// Whether the host has asked this instance's `activate` to finish early, because another
    /// handler call for the same name is waiting.
    is_yield_requested: watch::Sender<bool>,
}

impl Plugin {
    /// Returns the plugin's type, such as `CSIPlugin`.
    pub fn kind(&self) -> &str {
        &self.info.kind
    }

    /// Returns the plugin's name within its type.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// Returns the path of the plugin's registration socket.
    pub fn path(&self) -> &Path {
        self.socket.path()
    }

    /// Returns the path of the socket on which the plugin serves its API. This is the registration
    /// socket unless the plugin reported a separate endpoint.
    pub fn endpoint(&self) -> &Path {
        &self.info.endpoint
    }

    /// Returns the versions that the plugin supports, in the order that it listed them.
    pub fn versions(&self) -> &[String] {
        &self.info.versions
    }

    /// Returns a number that distinguishes this socket from every other, including earlier sockets
    /// at the same path.
    ///
    /// The registry lists the plugin under the same number.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Opens a new connection to the plugin's [`endpoint`](Self::endpoint), for use with your own
    /// protocol.
    ///
    /// Unlike a plain `connect`, this accepts a path of any length, and a hung mount cannot stall
    /// it. For gRPC, call it from the connector that you pass to tonic's
    /// `Endpoint::connect_with_connector`. Dropping the future abandons the attempt.
    ///
    /// ```
    /// use nodeplug::{HandlerError, Plugin};
    /// use tokio::io::AsyncWriteExt;
    ///
    /// async fn greet(plugin: &Plugin) -> Result<(), HandlerError> {
    ///     let mut stream = plugin.connect().await?;
    ///     stream.write_all(b"hello\n").await.map_err(HandlerError::passing)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an error if the endpoint is not an absolute path, or if the connection fails. If you
    /// return that error from [`register`](crate::Handler::register), the host retries as it does
    /// when it cannot connect to a plugin of a built-in type.
    pub async fn connect(&self) -> Result<UnixStream, HandlerError> {
        let path = self
            .absolute_endpoint()
            .map_err(HandlerError::from_call_error)?;
        let result = nodeplug_wire::connect(path).await;
        result.map_err(|source| {
            HandlerError::from_client_error(client::Error::from_connect(path, source))
        })
    }
}

// These methods are used only by the host and the built-in handlers.
impl Plugin {
    pub(crate) fn new(
        generation: Generation,
        attempt: u32,
        info: Arc<Info>,
        socket: Arc<SharedClient>,
    ) -> Self {
        let endpoint = if info.endpoint == socket.path() {
            socket.clone()
        } else {
            // A driver may restart while its registrar keeps running, so accept any socket at this
            // path.
            SharedClient::new(info.endpoint.clone(), None)
        };
        Self {
            generation,
            attempt,
            info,
            socket,
            endpoint,
            revocation: Revocation::default(),
            is_outdated: Arc::default(),
            is_yield_requested: watch::Sender::new(false),
        }
    }

    /// Returns whether the handler's `register` has been called for this socket before.
    pub(crate) fn is_retry(&self) -> bool {
        self.attempt > 0
    }

    /// Returns the deadline for a call during registration, which grows with each failure.
    ///
    /// `failures_since_register` is the number of the handler's own calls to the plugin that have
    /// failed since its `register` began.
    pub(crate) fn call_deadline(&self, failures_since_register: u32) -> Duration {
        deadline::after_failures(self.attempt.saturating_add(failures_since_register))
    }

    /// Returns the connection to the plugin's endpoint, opening it if necessary.
    pub(crate) async fn connect_endpoint(&self) -> Result<Client, CallError> {
        self.absolute_endpoint()?;
        self.endpoint.connect().await
    }

    fn absolute_endpoint(&self) -> Result<&Path, CallError> {
        let path = self.endpoint();
        if !path.is_absolute() {
            return Err(CallError::relative_endpoint(path.to_owned()));
        }
        Ok(path)
    }

    /// Closes the connection to the endpoint once the calls that use it have finished.
    pub(crate) fn disconnect_endpoint(&self) {
        self.endpoint.disconnect();
    }

    /// Returns the client for the endpoint, or `None` if the endpoint is the registration socket.
    pub(crate) fn separate_endpoint(&self) -> Option<&SharedClient> {
        if Arc::ptr_eq(&self.endpoint, &self.socket) {
            return None;
        }
        Some(&self.endpoint)
    }

    /// Marks the plugin's earlier replies as out of date, because the instance has been on standby
    /// or another process has taken over its endpoint.
    pub(crate) fn mark_outdated(&self) {
        self.is_outdated.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::Relaxed)
    }

    pub(crate) fn set_yield_requested(&self, is_yield_requested: bool) {
        self.is_yield_requested.send_replace(is_yield_requested);
    }

    /// Waits until the host asks this instance's `activate` to finish early, because another
    /// handler call for the same name is waiting.
    pub(crate) async fn wait_for_yield_request(&self) {
        // This fails only when every sender is dropped, and `self` owns a sender.
        let _ = self
            .is_yield_requested
            .subscribe()
            .wait_for(|&is_requested| is_requested)
            .await;
    }

    /// Refuses an instance that is already registered. The host deregisters it, and retries later.
    pub(crate) fn revoke(&self, reason: String) {
        self.revocation.revoke(reason);
    }

    /// Waits until the handler refuses this instance, and returns the refusal.
    pub(crate) async fn wait_for_revocation(&self) -> HandlerError {
        self.revocation.wait().await
    }
}
