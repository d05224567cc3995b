//! Notices that a registered plugin may have crashed, and finds out whether it has.
//!
//! A crash leaves the socket's file in place, so it raises no event in the directory. The host
//! holds an idle connection instead, which costs no wake-up and closes when the process dies. Only
//! where it has no file descriptor to spare does it poll.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_wire::FileId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use super::endpoint_watch::EndpointWatches;
use crate::lifecycle::Reached;
use crate::model::HandlerError;
use crate::plugin::{Plugin, SharedClient};
use crate::runtime::{descriptor_limit, lock};

/// How often a plugin is probed when no connection to it can be held.
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// How long such a plugin's connection stays open first, so that its notice can go over it.
const TIME_FOR_NOTICE: Duration = Duration::from_millis(40);
/// The descriptors that are left for handshakes, and for the program around the host.
const RESERVED_DESCRIPTORS: usize = 512;

/// How many instances keep the connections of their handshake, which cost 30 KiB each. A call on one
/// needs no connect, and reaches its instance even while a successor has taken the path. Any other
/// instance gets such a connection with its first call.
const MAX_KEPT_CONNECTIONS: usize = 32;

/// What the connections to registered plugins may take. Clones share it.
#[derive(Clone)]
pub(super) struct ConnectionBudget {
    descriptors: Arc<Semaphore>,
    kept: Arc<Semaphore>,
}

impl ConnectionBudget {
    pub(super) fn for_this_process() -> Self {
        let limit = descriptor_limit();
        // Under a low limit, idle connections still get a quarter.
        let reserved = RESERVED_DESCRIPTORS.min(limit / 4 * 3);
        Self {
            descriptors: Arc::new(Semaphore::new(limit - reserved)),
            kept: Arc::new(Semaphore::new(MAX_KEPT_CONNECTIONS)),
        }
    }

    /// The right to keep an instance's connections while no call is on them.
    pub(super) fn try_keep(&self) -> Option<OwnedSemaphorePermit> {
        self.kept.clone().try_acquire_owned().ok()
    }
}

/// The sockets that must answer for an instance to be reachable.
#[derive(Clone)]
pub(super) struct Monitor {
    pub(super) socket: Arc<SharedClient>,
    /// The plugin, if its endpoint is monitored too.
    pub(super) endpoint: Option<Plugin>,
    /// The endpoint's file as the lifecycle last heard of it.
    pub(super) known_file: Arc<Mutex<Option<FileId>>>,
}

impl Monitor {
    /// Checks that each socket speaks gRPC, and connects where no connection is open.
    pub(super) async fn probe(&self) -> Result<Reached, HandlerError> {
        if let Err(error) = self.connect().await {
            // A connection to a process that hangs would hide the one that replaces it.
            self.disconnect();
            return Err(error);
        }

        let Some(plugin) = &self.endpoint else {
            return Ok(Reached::SameEndpoint);
        };
        let connected = plugin
            .separate_endpoint()
            .and_then(SharedClient::connected_file);
        let known = std::mem::replace(&mut *lock(&self.known_file), connected);
        if known.is_none() || known == connected {
            return Ok(Reached::SameEndpoint);
        }
        plugin.mark_outdated();
        Ok(Reached::NewEndpoint)
    }

    /// Returns when it is time to probe, or with the refusal if the handler revokes the instance.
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
            // A plugin that is revoked has often hung up too, and the refusal says more.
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

    /// Returns when a connection closes, cannot be opened, or is to an endpoint that is outdated.
    async fn disconnected(&self, watches: &EndpointWatches) {
        let Some(endpoint) = self.separate_endpoint() else {
            return self.socket.hung_up().await;
        };
        // A handler that has not called the endpoint leaves it to a probe to connect first.
        let Some(connected) = endpoint.connected_file() else {
            return;
        };
        let known = *lock(&self.known_file).get_or_insert(connected);

        tokio::select! {
            () = self.socket.hung_up() => {}
            () = endpoint.hung_up() => {}
            // The old process may live on, and keep its connection open.
            () = Box::pin(watches.replaced(endpoint.path(), known)) => endpoint.disconnect(),
        }
    }

    fn separate_endpoint(&self) -> Option<&SharedClient> {
        self.endpoint.as_ref().and_then(Plugin::separate_endpoint)
    }

    /// Has idle connections take the place of those on which the host has finished its calls.
    pub(super) fn disconnect_if_unused(&self) {
        self.socket.disconnect_if_unused();
        if let Some(endpoint) = self.separate_endpoint() {
            endpoint.disconnect_if_unused();
        }
    }

    async fn disconnect_until_next_poll(&self) {
        sleep(TIME_FOR_NOTICE).await;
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
