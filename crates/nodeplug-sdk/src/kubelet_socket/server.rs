//! Serves a device plugin, and calls `Register` whenever the kubelet may have forgotten it.
//!
//! The kubelet keeps one entry for each resource name. When any `ListAndWatch` stream for that name
//! ends, the kubelet takes the resource offline, even if a newer instance has registered since. So
//! a plugin waits for any old stream to end before it registers. It also registers again when its
//! predecessor stops. The predecessor is the instance whose socket this one replaced.
//!
//! Kubelets after 1.34 keep one entry per socket, and reject `Register` for a socket that has an
//! open stream. If that stream is ours, we are already registered. Otherwise it belongs to our
//! predecessor, and will end soon.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::text::printable;
use nodeplug_wire::client::limits::REGISTER_DEADLINE;
use nodeplug_wire::client::{self, Client};
use nodeplug_wire::proto::device::device_plugin_server::{DevicePlugin, DevicePluginServer};
use nodeplug_wire::proto::device::{Empty, RegisterRequest, VERSION};
use nodeplug_wire::rules::ALREADY_CONNECTED;
use nodeplug_wire::{Drain, Listener, SocketFile};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request};

use super::streams::{CountingPlugin, OpenStreams};
use crate::socket::SocketServer;
use crate::status::{REFUSAL_BACKOFF, Status, StatusSender};

/// How often to retry while no kubelet responds.
const KUBELET_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long to wait for an old stream to end, or for the kubelet to finish handling the end of a
/// stream.
const OLD_STREAM_GRACE: Duration = Duration::from_millis(250);
/// The back-off while the kubelet has another instance's stream open for our path. The kubelet logs
/// every attempt, so the delays grow.
const ALREADY_CONNECTED_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// The state of a device plugin that persists when its socket is bound again.
pub(super) struct Server<P> {
    pub(super) drain: Drain,
    pub(super) registrant: Registrant<P>,
}

/// The part of a [`Server`] that calls `Register`.
pub(super) struct Registrant<P> {
    pub(super) resource: String,
    pub(super) socket_name: String,
    pub(super) plugin: Arc<P>,
    pub(super) status: StatusSender,
    pub(super) kubelet_path: PathBuf,
    /// A connection to the instance whose socket we replaced. It is cleared when that instance
    /// stops.
    pub(super) predecessor: Option<Client>,
}

/// The outcome of one attempt to register.
enum RegisterOutcome {
    /// The kubelet has accepted the plugin. `kubelet` identifies the `kubelet.sock` file that was
    /// called, so that a restart of the kubelet can be detected.
    Accepted {
        kubelet: SocketFile,
    },
    Refused {
        reason: String,
    },
    /// The kubelet already has an open stream for our socket's path.
    AlreadyConnected {
        kubelet: SocketFile,
    },
    /// No kubelet was reachable, or it did not accept or reject the plugin in time.
    NoKubelet,
}

impl<P: DevicePlugin> SocketServer for Server<P> {
    async fn serve(&mut self, listener: Listener) {
        let (plugin, streams) = CountingPlugin::new(self.registrant.plugin.clone());

        // The kubelet calls the plugin's socket before responding to `Register`, so the server must
        // run concurrently with the `Register` call.
        tokio::join!(
            self.drain.serve(listener, DevicePluginServer::new(plugin)),
            self.registrant.stay_registered(streams),
        );
    }

    fn report_standby(&mut self) {
        self.registrant.set_status(Status::StandingBy);
    }
}

impl<P: DevicePlugin> Registrant<P> {
    async fn stay_registered(&mut self, mut streams: OpenStreams) -> Infallible {
        self.set_status(Status::Waiting);
        if let Some(predecessor) = &self.predecessor {
            // A predecessor built on this crate closes its connections as soon as its socket is
            // replaced. Wait briefly for that, and then give the kubelet time to handle the end of
            // the predecessor's stream.
            let _ = timeout(OLD_STREAM_GRACE, predecessor.closed()).await;
            sleep(OLD_STREAM_GRACE).await;
        }

        let mut refusal_backoff = REFUSAL_BACKOFF;
        let mut already_connected_backoff = ALREADY_CONNECTED_BACKOFF;
        loop {
            if self.predecessor.as_ref().is_some_and(Client::is_closed) {
                self.predecessor = None;
                already_connected_backoff.reset();
            }

            streams.forget_closed();
            match self.register().await {
                RegisterOutcome::Accepted { kubelet } => {
                    refusal_backoff.reset();
                    already_connected_backoff.reset();
                    self.mark_registered_and_wait(&kubelet, streams.wait_until_opened_and_closed())
                        .await;
                }
                RegisterOutcome::AlreadyConnected { kubelet } if streams.is_any_open() => {
                    self.mark_registered_and_wait(&kubelet, streams.wait_until_none_open())
                        .await;
                }
                RegisterOutcome::AlreadyConnected { .. } => {
                    self.set_status(Status::Waiting);
                    let delay = already_connected_backoff.next_delay();
                    let _ = timeout(delay, self.wait_for_predecessor_to_stop()).await;
                }
                RegisterOutcome::Refused { reason } => {
                    self.set_status(Status::Refused(reason));
                    sleep(refusal_backoff.next_delay()).await;
                }
                RegisterOutcome::NoKubelet => {
                    self.set_status(Status::Waiting);
                    sleep(KUBELET_POLL_INTERVAL).await;
                }
            }
        }
    }

    /// Sets the status to registered, and waits until the plugin needs to register again.
    async fn mark_registered_and_wait(
        &self,
        kubelet: &SocketFile,
        stream_end: impl Future<Output = ()>,
    ) {
        self.set_status(Status::Registered);
        tokio::select! {
            () = kubelet.displaced() => self.set_status(Status::Waiting),
            () = stream_end => self.set_status(Status::Waiting),
            // The predecessor's exit may have deregistered us. Only the next `Register` response
            // shows whether it has, so leave the status unchanged.
            () = self.wait_for_predecessor_to_stop() => {}
        }
        sleep(OLD_STREAM_GRACE).await;
    }

    fn set_status(&self, status: Status) {
        if self.status.set(status.clone()) {
            tracing::info!("{}: {status}", self.resource);
        }
    }

    /// Waits until the predecessor stops. Never returns if there is no predecessor.
    async fn wait_for_predecessor_to_stop(&self) {
        match &self.predecessor {
            Some(predecessor) => predecessor.closed().await,
            None => std::future::pending().await,
        }
    }

    async fn register(&self) -> RegisterOutcome {
        // Identify the socket file before connecting. If the file is replaced between the two
        // steps, we later detect that, and treat it as a kubelet restart.
        let Ok(kubelet) = SocketFile::at(&self.kubelet_path).await else {
            return RegisterOutcome::NoKubelet;
        };
        let Ok(client) = Client::connect(&self.kubelet_path).await else {
            return RegisterOutcome::NoKubelet;
        };

        // The deadline also covers the plugin's own code, which provides the options.
        let call = async { client.register(self.register_request().await).await };
        match timeout(REGISTER_DEADLINE, call).await {
            Ok(Ok(())) => RegisterOutcome::Accepted { kubelet },
            Ok(Err(error)) => RegisterOutcome::from_error(&error, kubelet),
            Err(_) => RegisterOutcome::NoKubelet,
        }
    }

    async fn register_request(&self) -> RegisterRequest {
        let request = Request::new(Empty {});
        let options = match self.plugin.get_device_plugin_options(request).await {
            Ok(response) => Some(response.into_inner()),
            // Register without options. The kubelet calls `GetDevicePluginOptions` itself, and
            // reports the failure.
            Err(_) => None,
        };
        RegisterRequest {
            version: VERSION.into(),
            endpoint: self.socket_name.clone(),
            resource_name: self.resource.clone(),
            options,
        }
    }
}

impl RegisterOutcome {
    fn from_error(error: &client::Error, kubelet: SocketFile) -> Self {
        match error.status() {
            Some(status) if status.message().contains(ALREADY_CONNECTED) => {
                Self::AlreadyConnected { kubelet }
            }
            // `Aborted` means that the host abandoned the call without accepting or rejecting the
            // plugin.
            Some(status) if status.code() != Code::Aborted => Self::Refused {
                reason: printable(status.message()),
            },
            _ => Self::NoKubelet,
        }
    }
}
