//! Detects that a registered plugin may have crashed, and probes it to find out.
//!
//! A crash leaves the socket file in place, so it raises no inotify event. Instead, the host holds
//! an idle connection, which causes no wake-ups and closes when the process dies. The host polls
//! only when it has no file descriptor to spare.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::FileId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use super::endpoint_watch::EndpointWatches;
use crate::lifecycle::ProbeOutcome;
use crate::model::HandlerError;
use crate::plugin::{Plugin, SharedClient};
use crate::runtime::{descriptor_limit, lock};

/// How often a plugin is probed when the host cannot keep a connection to it open.
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// How long a polled plugin's connection stays open before it is closed, so that
/// `NotifyRegistrationStatus` can reuse it.
const NOTIFY_GRACE: Duration = Duration::from_millis(40);
/// The number of file descriptors reserved for handshakes and for the embedding program.
const RESERVED_DESCRIPTORS: usize = 512;

/// The maximum number of instances whose gRPC connections stay open after the handshake. Each
/// connection costs 30 KiB. A call on a kept connection does not need to connect, and reaches its
/// instance even after a successor has replaced the socket. Other instances get such a connection
/// on their first call.
const MAX_KEPT_CONNECTIONS: usize = 32;

/// The limits on connections to registered plugins. Clones share the same budget.
#[derive(Clone)]
pub(super) struct ConnectionBudget {
    descriptors: Arc<Semaphore>,
    kept: Arc<Semaphore>,
}

impl ConnectionBudget {
    pub(super) fn for_this_process() -> Self {
        let limit = descriptor_limit();
        // If the descriptor limit is low, idle connections still get a quarter of it.
        let reserved = RESERVED_DESCRIPTORS.min(limit / 4 * 3);
        Self {
            descriptors: Arc::new(Semaphore::new(limit - reserved)),
            kept: Arc::new(Semaphore::new(MAX_KEPT_CONNECTIONS)),
        }
    }

    /// Tries to get a permit to keep an instance's connections open between calls.
    pub(super) fn try_keep(&self) -> Option<OwnedSemaphorePermit> {
        self.kept.clone().try_acquire_owned().ok()
    }
}

/// Monitors the sockets that must respond for an instance to count as reachable.
#[derive(Clone)]
pub(super) struct Monitor {
    pub(super) socket: Arc<SharedClient>,
    /// The plugin, if its endpoint is monitored too.
    pub(super) endpoint: Option<Plugin>,
    /// The endpoint's file that was last reported to the lifecycle.
    pub(super) known_file: Arc<Mutex<Option<FileId>>>,
}

impl Monitor {
    /// Checks that each socket speaks gRPC, connecting first if no connection is open.
    pub(super) async fn probe(&self) -> Result<ProbeOutcome, HandlerError> {
        if let Err(error) = self.connect().await {
            // Disconnect, because a connection to a hung process would hide its replacement.
            self.disconnect();
            return Err(error);
        }

        let Some(plugin) = &self.endpoint else {
            return Ok(ProbeOutcome::SameEndpoint);
        };
        let connected = plugin
            .separate_endpoint()
            .and_then(SharedClient::connected_file);
        let known = std::mem::replace(&mut *lock(&self.known_file), connected);
        if known.is_none() || known == connected {
            return Ok(ProbeOutcome::SameEndpoint);
        }
        plugin.mark_outdated();
        Ok(ProbeOutcome::NewEndpoint)
    }

    /// Waits until the instance should be probed. Returns an error if the handler revokes the
    /// instance first.
    pub(super) async fn watch(
        &self,
        budget: &ConnectionBudget,
        watches: &EndpointWatches,
    ) -> Result<(), HandlerError> {
        // The permits are held until this returns.
        let permits = budget
            .descriptors
            .try_acquire_many(self.descriptors_needed());
        tokio::select! {
            // A revoked plugin has often disconnected too, and the refusal is more informative.
            biased;
            refusal = self.revoked() => Err(refusal),
            () = self.disconnected(watches), if permits.is_ok() => Ok(()),
            () = self.disconnect_until_next_poll(), if permits.is_err() => Ok(()),
        }
    }

    fn descriptors_needed(&self) -> u32 {
        match self.separate_endpoint() {
            Some(_) => 2,
            None => 1,
        }
    }

    async fn revoked(&self) -> HandlerError {
        match &self.endpoint {
            Some(plugin) => plugin.revoked().await,
            None => pending().await,
        }
    }

    /// Waits until a connection closes or cannot be opened, or until the endpoint is replaced.
    async fn disconnected(&self, watches: &EndpointWatches) {
        let Some(endpoint) = self.separate_endpoint() else {
            return self.socket.hung_up().await;
        };
        // If the handler has never connected to the endpoint, return so that a probe connects.
        let Some(connected) = endpoint.connected_file() else {
            return;
        };
        let known = *lock(&self.known_file).get_or_insert(connected);

        tokio::select! {
            () = self.socket.hung_up() => {}
            () = endpoint.hung_up() => {}
            // The old process may keep running, and keep its connection open.
            () = Box::pin(watches.replaced(endpoint.path(), known)) => endpoint.disconnect(),
        }
    }

    fn separate_endpoint(&self) -> Option<&SharedClient> {
        self.endpoint.as_ref().and_then(Plugin::separate_endpoint)
    }

    /// Closes the gRPC connections that no call is using. Monitoring replaces them with cheaper
    /// idle connections.
    pub(super) fn disconnect_if_unused(&self) {
        self.socket.disconnect_if_unused();
        if let Some(endpoint) = self.separate_endpoint() {
            endpoint.disconnect_if_unused();
        }
    }

    async fn disconnect_until_next_poll(&self) {
        sleep(NOTIFY_GRACE).await;
        self.disconnect();
        sleep(POLL_PERIOD).await;
    }

    fn disconnect(&self) {
        self.socket.disconnect();
        if let Some(plugin) = &self.endpoint {
            plugin.disconnect_endpoint();
        }
    }

    async fn connect(&self) -> Result<(), HandlerError> {
        let client = self.socket.connect().await.map_err(HandlerError::call)?;
        client.expect_grpc().await.map_err(HandlerError::client)?;

        if let Some(plugin) = &self.endpoint {
            let client = plugin
                .connect_endpoint()
                .await
                .map_err(HandlerError::call)?;
            client.expect_grpc().await.map_err(HandlerError::client)?;
        }
        Ok(())
    }
}
