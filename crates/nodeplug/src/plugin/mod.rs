mod shared_client;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::client::Client;
use tokio::sync::SetOnce;

pub(crate) use shared_client::SharedClient;

use crate::model::{CallError, HandlerError, Info};

/// A plugin as it described itself. Its strings are unchecked.
#[derive(Debug, Clone)]
pub struct Plugin {
    generation: u64,
    attempt: u32,
    info: Arc<Info>,
    socket: Arc<SharedClient>,
    endpoint: Arc<SharedClient>,
    failure: Arc<SetOnce<String>>,
}

impl Plugin {
    pub(crate) fn new(
        generation: u64,
        attempt: u32,
        info: Arc<Info>,
        socket: Arc<SharedClient>,
    ) -> Self {
        let shared = info.endpoint == socket.path();
        let endpoint = if shared {
            socket.clone()
        } else {
            SharedClient::new(info.endpoint.clone(), None)
        };
        Self {
            generation,
            attempt,
            info,
            socket,
            endpoint,
            failure: Arc::default(),
        }
    }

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

    /// Tells this socket from every other, also from an earlier one at the same path.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The deadline of a call during registration. It starts short, so that a hang is soon reported, and grows with
    /// each attempt to the kubelet's 2 minutes, so that a slow plugin still gets through.
    pub(crate) fn call_deadline(&self, later_failures: u32) -> Duration {
        let failures = self.attempt.saturating_add(later_failures);
        Duration::from_secs(
            5_u64
                .saturating_mul(3_u64.saturating_pow(failures))
                .min(120),
        )
    }

    pub(crate) fn disconnect_endpoint(&self) {
        self.endpoint.disconnect();
    }

    pub(crate) fn is_retry(&self) -> bool {
        self.attempt > 0
    }

    /// Refuses an instance that is registered already. It is deregistered, and later tried again.
    pub(crate) fn fail(&self, reason: String) {
        // The first reason stands.
        let _ = self.failure.set(reason);
    }

    pub(crate) async fn failed(&self) -> HandlerError {
        HandlerError::refused(self.failure.wait().await.clone())
    }

    /// Gives the connection to the plugin's endpoint, which is opened if need be.
    pub(crate) async fn connect_endpoint(&self) -> Result<Client, CallError> {
        if !self.endpoint().is_absolute() {
            return Err(CallError::relative_endpoint(self.endpoint().to_owned()));
        }
        self.endpoint.connect().await
    }
}
