//! Notices that a registered plugin may have crashed, and finds out whether it has.
//!
//! A crash leaves the socket's file in place, so it raises no event in the directory. The host
//! holds an idle connection instead, which costs no wake-up and closes when the process dies. Only
//! where it has no file descriptor to spare does it poll.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use nodeplug_wire::client::Client;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::model::HandlerError;
use crate::plugin::{Plugin, SharedClient};
use crate::runtime::descriptor_limit;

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
}

impl Monitor {
    /// Checks that each socket speaks gRPC, and connects where no connection is open.
    pub(super) async fn probe(&self) -> Result<(), HandlerError> {
        self.connect().await?;
        Ok(())
    }

    /// Returns when it is time to probe, or with the refusal if the handler revokes the instance.
    pub(super) async fn watch(&self, budget: &DescriptorBudget) -> Result<(), HandlerError> {
        // The permits are held until this returns.
        let permits = budget.0.try_acquire_many(self.descriptors_needed());
        tokio::select! {
            // A plugin that is revoked has often hung up too, and the refusal says more.
            biased;
            refusal = self.revoked() => Err(refusal),
            () = self.disconnected(), if permits.is_ok() => Ok(()),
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

    /// Returns when a connection closes, or cannot be opened.
    async fn disconnected(&self) {
        let Ok(clients) = self.connect().await else {
            return;
        };
        let closures = clients.iter().map(|client| Box::pin(client.closed()));
        select_all(closures).await;
    }

    async fn disconnect_until_next_poll(&self) {
        sleep(TIME_FOR_NOTICE).await;
        self.socket.disconnect();
        if let Some(plugin) = &self.endpoint {
            plugin.disconnect_endpoint();
        }
        sleep(POLL_PERIOD).await;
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
