//! Detects that a registered plugin may have crashed, and probes it to find out.
//!
//! A crash leaves the socket file in place, so it raises no inotify event. Instead, the host holds
//! an idle connection, which causes no wake-ups and closes when the process dies. The host polls a
//! plugin only when it has no file descriptor to spare for that connection.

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
const NOTIFY_GRACE_PERIOD: Duration = Duration::from_millis(40);
/// The number of file descriptors reserved for handshakes and for the embedding program.
const RESERVED_DESCRIPTORS: usize = 512;

/// The maximum number of instances whose gRPC connections stay open after the handshake. Each
/// connection costs 30 KiB. An open connection saves a reconnect, and still reaches the instance
/// after a successor has replaced the socket. For any other instance, the host closes the
/// connections after the handshake, and reconnects when it first calls that instance.
const MAX_KEPT_CONNECTIONS: usize = 32;

/// The limits on connections to registered plugins. Clones share the same budget.
#[derive(Clone)]
pub(super) struct ConnectionBudget {
    descriptors: Arc<Semaphore>,
    kept_connections: Arc<Semaphore>,
}

impl ConnectionBudget {
    pub(super) fn for_this_process() -> Self {
        let limit = descriptor_limit();
        // If the descriptor limit is low, idle connections still get a quarter of it.
        let reserved = RESERVED_DESCRIPTORS.min(limit / 4 * 3);
        Self {
            descriptors: Arc::new(Semaphore::new(limit - reserved)),
            kept_connections: Arc::new(Semaphore::new(MAX_KEPT_CONNECTIONS)),
        }
    }

    /// Tries to get a permit to keep an instance's connections open between calls.
    pub(super) fn try_acquire_keep_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.kept_connections.clone().try_acquire_owned().ok()
    }
}

/// Monitors the sockets that must respond for an instance to count as reachable.
#[derive(Clone)]
pub(super) struct Monitor {
    pub(super) socket: Arc<SharedClient>,
    /// The plugin, if its endpoint is monitored too.
    pub(super) monitored_plugin: Option<Plugin>,
    /// The identity of the endpoint's socket file when it was last seen. If a probe connects to a
    /// different file, the endpoint was replaced.
    pub(super) endpoint_file_id: Arc<Mutex<Option<FileId>>>,
}

impl Monitor {
    /// Checks that each socket speaks gRPC, connecting first if no connection is open.
    pub(super) async fn probe(&self) -> Result<ProbeOutcome, HandlerError> {
        if let Err(error) = self.connect_and_check_grpc().await {
            // Disconnect, because a probe reuses an open connection. If the process has hung, later
            // probes would otherwise never reach a new process that has replaced it.
            self.disconnect();
            return Err(error);
        }

        let Some(plugin) = &self.monitored_plugin else {
            return Ok(ProbeOutcome::SameEndpoint);
        };
        let connected_file = plugin
            .separate_endpoint()
            .and_then(SharedClient::connected_file);
        let last_seen_file = std::mem::replace(&mut *lock(&self.endpoint_file_id), connected_file);
        if last_seen_file.is_none() || last_seen_file == connected_file {
            return Ok(ProbeOutcome::SameEndpoint);
        }
        plugin.mark_outdated();
        Ok(ProbeOutcome::NewEndpoint)
    }

    /// Waits until the instance should be probed. Returns an error if the handler revokes the
    /// instance first. To revoke is to refuse an instance that the handler has already registered.
    pub(super) async fn wait_until_probe_needed(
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
            refusal = self.wait_for_revocation() => Err(refusal),
            () = self.wait_for_disconnect(watches), if permits.is_ok() => Ok(()),
            () = self.disconnect_until_next_poll(), if permits.is_err() => Ok(()),
        }
    }

    fn descriptors_needed(&self) -> u32 {
        match self.separate_endpoint() {
            Some(_) => 2,
            None => 1,
        }
    }

    async fn wait_for_revocation(&self) -> HandlerError {
        match &self.monitored_plugin {
            Some(plugin) => plugin.wait_for_revocation().await,
            None => pending().await,
        }
    }

    /// Waits until a connection closes or cannot be opened, or until the endpoint is replaced.
    async fn wait_for_disconnect(&self, watches: &EndpointWatches) {
        let Some(endpoint) = self.separate_endpoint() else {
            return self.socket.wait_for_hang_up().await;
        };
        // If the handler has never connected to the endpoint, return so that a probe connects.
        let Some(connected_file) = endpoint.connected_file() else {
            return;
        };
        let last_seen_file = *lock(&self.endpoint_file_id).get_or_insert(connected_file);

        tokio::select! {
            () = self.socket.wait_for_hang_up() => {}
            () = endpoint.wait_for_hang_up() => {}
            // Also watch the file, because after a replacement the old process may keep running and
            // keep its connection open.
            () = Box::pin(watches.wait_until_replaced(endpoint.path(), last_seen_file)) => endpoint.disconnect(),
        }
    }

    fn separate_endpoint(&self) -> Option<&SharedClient> {
        self.monitored_plugin
            .as_ref()
            .and_then(Plugin::separate_endpoint)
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
        sleep(NOTIFY_GRACE_PERIOD).await;
        self.disconnect();
        sleep(POLL_PERIOD).await;
    }

    fn disconnect(&self) {
        self.socket.disconnect();
        if let Some(plugin) = &self.monitored_plugin {
            plugin.disconnect_endpoint();
        }
    }

    async fn connect_and_check_grpc(&self) -> Result<(), HandlerError> {
        let client = self
            .socket
            .connect()
            .await
            .map_err(HandlerError::from_call_error)?;
        client
            .check_speaks_grpc()
            .await
            .map_err(HandlerError::from_client_error)?;

        if let Some(plugin) = &self.monitored_plugin {
            let client = plugin
                .connect_endpoint()
                .await
                .map_err(HandlerError::from_call_error)?;
            client
                .check_speaks_grpc()
                .await
                .map_err(HandlerError::from_client_error)?;
        }
        Ok(())
    }
}
