//! The plugin as the scripted kubelet knows it, and the calls that the kubelet makes to it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::client::limits::KUBELET_MAX_MESSAGE;
use nodeplug_wire::client::{Client, DeviceLists};
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::device::Device;
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, PluginInfo, RegistrationStatus};
use tokio::time::{Instant, sleep, timeout};

use crate::handshake::{self, CallFailure, Caller};

/// The delays between calls to an endpoint that is not ready. They are short, since there is only
/// one plugin, and somebody waits for the result.
const ENDPOINT_RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(50));

/// How a plugin makes itself known to the kubelet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mechanism {
    /// It serves the registration API in `plugins_registry`, which the kubelet watches.
    Watcher,
    /// It calls `Register` on `kubelet.sock`, and serves no registration API.
    KubeletSocket,
}

/// A plugin that has made itself known. Dropping it ends the kubelet's stream, if there is one.
pub(crate) struct Plugin {
    pub(crate) mechanism: Mechanism,
    /// Its registration socket, or the endpoint that it named in `Register`.
    pub(crate) socket: PathBuf,
    pub(crate) info: PluginInfo,
    /// A device plugin's `ListAndWatch`, which the kubelet holds open.
    stream: Option<Box<DeviceLists>>,
}

impl Plugin {
    pub(super) fn new(mechanism: Mechanism, socket: PathBuf, info: PluginInfo) -> Self {
        Self {
            mechanism,
            socket,
            info,
            stream: None,
        }
    }

    pub(crate) fn endpoint(&self) -> &Path {
        handshake::endpoint(&self.info, &self.socket)
    }

    pub(crate) fn is_device_plugin(&self) -> bool {
        self.info.r#type == DEVICE_PLUGIN
    }

    /// Makes the kubelet's first call to the endpoint, each time under `call_deadline`.
    ///
    /// It passes each failure to `should_retry`, and tries again if that says so and `wait` has
    /// not passed. For a CSI driver it gives the answer to `NodeGetInfo`.
    pub(crate) async fn wait_for_endpoint(
        &self,
        wait: Duration,
        call_deadline: Duration,
        should_retry: impl Fn(&CallFailure) -> bool,
    ) -> Result<Option<NodeGetInfoResponse>, CallFailure> {
        let caller = Caller::within(call_deadline);
        let deadline = Instant::now() + wait;
        let mut backoff = ENDPOINT_RETRY;
        loop {
            let answer = caller
                .probe_endpoint(&self.info.r#type, self.endpoint())
                .await;
            match &answer {
                Err(failure) if Instant::now() < deadline && should_retry(failure) => {
                    sleep(backoff.next_delay()).await;
                }
                _ => return answer,
            }
        }
    }

    /// Tells the plugin that it is registered. One that called `Register` has had its answer.
    pub(crate) async fn notify_registered(&self) -> Result<(), CallFailure> {
        if self.mechanism == Mechanism::KubeletSocket {
            return Ok(());
        }
        let authority = handshake::kubelet_authority(&self.socket);
        let client = Client::connect_as(&self.socket, &authority).await?;
        let status = RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        };
        Ok(client.notify_registration_status(status).await?)
    }

    /// Opens `ListAndWatch` and keeps it open. Gives the devices of the first list.
    pub(crate) async fn open_stream(
        &mut self,
        deadline: Duration,
    ) -> Result<Vec<Device>, CallFailure> {
        let client = Client::connect(self.endpoint())
            .await?
            .with_deadline(deadline)
            .with_size_limit(KUBELET_MAX_MESSAGE);
        let (first_list, stream) = client.list_and_watch().await?;
        self.stream = Some(Box::new(stream));
        Ok(first_list.devices)
    }

    pub(crate) fn close_stream(&mut self) {
        self.stream = None;
    }

    /// Whether the open stream ends within `wait`, with no further list.
    pub(crate) async fn stream_ends_within(&mut self, wait: Duration) -> bool {
        let Some(stream) = &mut self.stream else {
            return false;
        };
        match timeout(wait, stream.next()).await {
            Ok(Ok(None) | Err(_)) => true,
            Ok(Ok(Some(_))) | Err(_) => false,
        }
    }

    /// Whether there is a stream whose connection the plugin has not closed.
    pub(crate) fn has_live_stream(&self) -> bool {
        match &self.stream {
            Some(stream) => !stream.client().is_closed(),
            None => false,
        }
    }
}
