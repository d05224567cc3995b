//! The [`Plugin`] that a handler is given, the connections behind it, and how a call fails.

mod call_error;
mod deadline;
mod revocation;
mod shared_client;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use call_error::{CallError, CallErrorKind};
use nodeplug_wire::DialError;
use nodeplug_wire::client::Client;
use revocation::Revocation;
pub(crate) use shared_client::SharedClient;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::model::{Generation, HandlerError, Info};

/// A plugin as it described itself, for a [`Handler`](crate::Handler) to check and to keep.
///
/// Clones are cheap. Its strings come straight from the plugin, so check them before use, and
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
    /// How many times the handler's `register` has been called for this generation before.
    attempt: u32,
    info: Arc<Info>,
    socket: Arc<SharedClient>,
    /// The same as `socket`, unless the plugin named another endpoint.
    endpoint: Arc<SharedClient>,
    revocation: Revocation,
    /// What it told the handler's `register` may no longer hold.
    is_outdated: Arc<AtomicBool>,
    /// Whether another instance of its name waits for its `activate` to end.
    is_in_the_way: watch::Sender<bool>,
}

impl Plugin {
    /// Its type, such as `CSIPlugin`.
    pub fn kind(&self) -> &str {
        &self.info.kind
    }

    /// Its name within that type.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// The path of its registration socket.
    pub fn path(&self) -> &Path {
        self.socket.path()
    }

    /// Where it serves. This is the registration socket unless the plugin named another.
    pub fn endpoint(&self) -> &Path {
        &self.info.endpoint
    }

    /// The versions that it supports, in its own order.
    pub fn versions(&self) -> &[String] {
        &self.info.versions
    }

    /// A number that tells this socket from every other, also from an earlier one at the same path.
    ///
    /// The registry lists it under the same number.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Opens a new connection to its [`endpoint`](Self::endpoint), for a protocol of your own.
    ///
    /// Unlike a plain `connect`, this takes a path of any length, and a mount that hangs cannot
    /// stall it. For gRPC, call it from the connector that you give tonic's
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
    /// Fails if the endpoint is not absolute, or cannot be connected to. Return the error from
    /// [`register`](crate::Handler::register), and the host retries as for a built-in type.
    pub async fn connect(&self) -> Result<UnixStream, HandlerError> {
        let path = self.endpoint();
        if !path.is_absolute() {
            let error = CallError::relative_endpoint(path.to_owned());
            return Err(HandlerError::call(error));
        }
        let result = nodeplug_wire::connect(path).await;
        result.map_err(|source| HandlerError::client(DialError::new(path, source).into()))
    }
}

// What only the host and the built-in handlers use.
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
            // A driver may restart behind its registrar, so any socket at this path will do.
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
            is_in_the_way: watch::Sender::new(false),
        }
    }

    /// Whether the handler's `register` has been called for this socket before.
    pub(crate) fn is_retry(&self) -> bool {
        self.attempt > 0
    }

    /// The deadline of a call during registration, which grows with each failure.
    ///
    /// `later_failures` counts the handler's own failed calls since its `register` began.
    pub(crate) fn call_deadline(&self, later_failures: u32) -> Duration {
        deadline::after_failures(self.attempt.saturating_add(later_failures))
    }

    /// Gives the connection to the plugin's endpoint, which is opened if need be.
    pub(crate) async fn connect_endpoint(&self) -> Result<Client, CallError> {
        if !self.endpoint().is_absolute() {
            return Err(CallError::relative_endpoint(self.endpoint().to_owned()));
        }
        self.endpoint.connect().await
    }

    /// Lets the connection to the endpoint close once the calls that use it have ended.
    pub(crate) fn disconnect_endpoint(&self) {
        self.endpoint.disconnect();
    }

    /// The connection to the endpoint, if that is another socket than the one that was found.
    pub(crate) fn separate_endpoint(&self) -> Option<&SharedClient> {
        if Arc::ptr_eq(&self.endpoint, &self.socket) {
            return None;
        }
        Some(&self.endpoint)
    }

    /// Notes that it has stood by, or that another process has taken over its endpoint.
    pub(crate) fn mark_outdated(&self) {
        self.is_outdated.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::Relaxed)
    }

    pub(crate) fn set_in_the_way(&self, is_in_the_way: bool) {
        self.is_in_the_way.send_replace(is_in_the_way);
    }

    /// Returns when another instance of the name waits for this one's `activate`.
    pub(crate) async fn in_the_way(&self) {
        // This fails only when every sender is gone, and `self` has one.
        let _ = self.is_in_the_way.subscribe().wait_for(|&is| is).await;
    }

    /// Refuses an instance that is registered already. It is deregistered, and later tried again.
    pub(crate) fn revoke(&self, reason: String) {
        self.revocation.revoke(reason);
    }

    /// Waits until the handler refuses this instance, and returns the refusal.
    pub(crate) async fn revoked(&self) -> HandlerError {
        self.revocation.wait().await
    }
}
