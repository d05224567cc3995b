//! Notices that a registered plugin may have crashed, and finds out whether it has.
//!
//! A crash leaves the socket's file in place, so it raises no event in the directory. The host
//! holds an idle connection instead, which costs no wake-up and closes when the process dies. Only
//! where it has no file descriptor to spare does it poll.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::select_all;
use nodeplug_wire::FileId;
use nodeplug_wire::client::Client;
use tokio::sync::Semaphore;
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

/// The file descriptors that idle connections may take. Clones share them.
#[derive(Clone)]
pub(super) struct DescriptorBudget(Arc<Semaphore>);

impl DescriptorBudget {
    pub(super) fn for_this_process() -> Self {
        let limit = descriptor_limit();
        // Under a low limit, idle connections still get a quarter.
        let reserved = RESERVED_DESCRIPTORS.min(limit / 4 * 3);
        Self(Arc::new(Semaphore::new(limit - reserved)))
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
        budget: &DescriptorBudget,
        watches: &EndpointWatches,
    ) -> Result<(), HandlerError> {
        // The permits are held until this returns.
        let permits = budget.0.try_acquire_many(self.descriptors_needed());
        tokio::select! {
            // A plugin that is revoked has often hung up too, and the refusal says more.
            biased;
            refusal = self.revoked() => Err(refusal),
            () = self.disconnected(watches), if permits.is_ok() => Ok(()),
            () = self.disconnect_until_next_poll(), if permits.is_err() => Ok(()),
        }
    }

    fn descriptors_needed(&self) -> u32 {
        match &self.endpoint {
            Some(plugin) if plugin.endpoint() != self.socket.path() => 2,
            _ => 1,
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
        let Ok(clients) = self.connect().await else {
            return;
        };
        let closures = clients.iter().map(|client| Box::pin(client.closed()));
        tokio::select! {
            _ = select_all(closures) => {}
            () = self.endpoint_replaced(watches) => {}
        }
    }

    async fn endpoint_replaced(&self, watches: &EndpointWatches) {
        let Some(endpoint) = self.endpoint.as_ref().and_then(Plugin::separate_endpoint) else {
            return pending().await;
        };
        // A handler that has not called the endpoint leaves it to us to connect first.
        let Some(connected) = endpoint.connected_file() else {
            return pending().await;
        };
        let known = *lock(&self.known_file).get_or_insert(connected);

        watches.replaced(endpoint.path(), known).await;
        // The old process may live on, and keep its connection open.
        endpoint.disconnect();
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

    /// Gives a connection to each socket, so at least one.
    async fn connect(&self) -> Result<Vec<Client>, HandlerError> {
        let client = self.socket.connect().await.map_err(HandlerError::call)?;
        client.expect_grpc().await.map_err(HandlerError::client)?;
        let mut clients = vec![client];

        if let Some(plugin) = &self.endpoint {
            let client = plugin
                .connect_endpoint()
                .await
                .map_err(HandlerError::call)?;
            client.expect_grpc().await.map_err(HandlerError::client)?;
            clients.push(client);
        }
        Ok(clients)
    }
}
