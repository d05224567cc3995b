//! Serves a device plugin, and calls `Register` whenever the kubelet may have forgotten it.
//!
//! The kubelet keeps one entry for each resource name. When any `ListAndWatch` stream for that name
//! ends, it takes the resource offline, even if a newer instance has registered since. So a plugin
//! registers only after an old stream has had time to end, and again when its predecessor stops.
//!
//! Kubelets after 1.34 keep an entry for each socket, and refuse a `Register` for one whose stream
//! is open. That stream is either ours, and all is well, or our predecessor's, which ends soon.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::client::limits::REGISTER_DEADLINE;
use nodeplug_wire::client::{self, Client};
use nodeplug_wire::proto::device::device_plugin_server::{DevicePlugin, DevicePluginServer};
use nodeplug_wire::proto::device::{Empty, RegisterRequest, VERSION};
use nodeplug_wire::rules::ALREADY_CONNECTED;
use nodeplug_wire::text::printable;
use nodeplug_wire::{Drain, Listener, SocketFile};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request};

use super::streams::{CountingPlugin, OpenStreams};
use crate::socket::SocketServer;
use crate::status::{REFUSAL_BACKOFF, Status, StatusSender};

/// How often to try while no kubelet answers.
const KUBELET_POLL: Duration = Duration::from_millis(200);
/// How long an old stream gets to end, and the kubelet to finish with one that has ended.
const OLD_STREAM_GRACE: Duration = Duration::from_millis(250);
/// The delays between tries while the kubelet holds another stream for our path. It logs each one.
const OCCUPIED_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// What lasts from one of a device plugin's sockets to the next.
pub(super) struct Server<P> {
    pub(super) drain: Drain,
    pub(super) registrant: Registrant<P>,
}

/// The half of a [`Server`] that calls `Register`.
pub(super) struct Registrant<P> {
    pub(super) resource: String,
    pub(super) socket_name: String,
    pub(super) plugin: Arc<P>,
    pub(super) status: StatusSender,
    pub(super) kubelet_path: PathBuf,
    /// A connection to the instance whose socket we took, until it stops.
    pub(super) predecessor: Option<Client>,
}

/// What came of one try to register.
enum Answer {
    /// The kubelet on this socket has accepted the plugin.
    Accepted {
        kubelet: SocketFile,
    },
    Refused {
        reason: String,
    },
    /// The kubelet on this socket has a stream open for our path.
    Occupied {
        kubelet: SocketFile,
    },
    /// No kubelet was reached, or none decided in time.
    Missing,
}

impl<P: DevicePlugin> SocketServer for Server<P> {
    async fn serve(&mut self, listener: Listener) {
        let (plugin, streams) = CountingPlugin::new(self.registrant.plugin.clone());

        // The kubelet calls the plugin before it answers `Register`, so both run at once.
        tokio::join!(
            self.drain.serve(listener, DevicePluginServer::new(plugin)),
            self.registrant.stay_registered(streams),
        );
    }

    fn stand_by(&mut self) {
        self.registrant.set_status(Status::StandingBy);
    }
}

impl<P: DevicePlugin> Registrant<P> {
    async fn stay_registered(&mut self, mut streams: OpenStreams) -> Infallible {
        self.set_status(Status::Waiting);
        if let Some(predecessor) = &self.predecessor {
            // One that is built on this crate closes its connections as soon as it loses the path.
            let _ = timeout(OLD_STREAM_GRACE, predecessor.closed()).await;
            sleep(OLD_STREAM_GRACE).await;
        }

        let mut refusal_backoff = REFUSAL_BACKOFF;
        let mut occupied_backoff = OCCUPIED_BACKOFF;
        loop {
            if self.predecessor.as_ref().is_some_and(Client::is_closed) {
                self.predecessor = None;
                occupied_backoff.reset();
            }

            match self.register().await {
                Answer::Accepted { kubelet } => {
                    refusal_backoff.reset();
                    occupied_backoff.reset();
                    self.while_registered(&kubelet, streams.ended()).await;
                }
                Answer::Occupied { kubelet } if streams.is_any_open() => {
                    self.while_registered(&kubelet, streams.none_open()).await;
                }
                Answer::Occupied { .. } => {
                    self.set_status(Status::Waiting);
                    let delay = occupied_backoff.next_delay();
                    let _ = timeout(delay, self.predecessor_stopped()).await;
                }
                Answer::Refused { reason } => {
                    self.set_status(Status::Refused(reason));
                    sleep(refusal_backoff.next_delay()).await;
                }
                Answer::Missing => {
                    self.set_status(Status::Waiting);
                    sleep(KUBELET_POLL).await;
                }
            }
        }
    }

    /// Returns when it is time to register again.
    async fn while_registered(&self, kubelet: &SocketFile, stream_end: impl Future<Output = ()>) {
        self.set_status(Status::Registered);
        tokio::select! {
            () = kubelet.displaced() => self.set_status(Status::Waiting),
            () = stream_end => self.set_status(Status::Waiting),
            // Only the answer to the next `Register` tells whether that has cost us anything.
            () = self.predecessor_stopped() => {}
        }
        sleep(OLD_STREAM_GRACE).await;
    }

    fn set_status(&self, status: Status) {
        if self.status.set(status.clone()) {
            tracing::info!("{}: {status}", self.resource);
        }
    }

    /// Never returns if there is no predecessor.
    async fn predecessor_stopped(&self) {
        match &self.predecessor {
            Some(predecessor) => predecessor.closed().await,
            None => std::future::pending().await,
        }
    }

    async fn register(&self) -> Answer {
        // The file comes first: if it is replaced before we connect, that is seen as a restart.
        let Ok(kubelet) = SocketFile::at_async(&self.kubelet_path).await else {
            return Answer::Missing;
        };
        let Ok(client) = Client::connect(&self.kubelet_path).await else {
            return Answer::Missing;
        };

        // The deadline also covers the author's own code, which gives the options.
        let call = async { client.register(self.register_request().await).await };
        match timeout(REGISTER_DEADLINE, call).await {
            Ok(Ok(())) => Answer::Accepted { kubelet },
            Ok(Err(error)) => Answer::from_error(&error, kubelet),
            Err(_) => Answer::Missing,
        }
    }

    async fn register_request(&self) -> RegisterRequest {
        let request = Request::new(Empty {});
        let options = match self.plugin.get_device_plugin_options(request).await {
            Ok(response) => Some(response.into_inner()),
            // The kubelet makes the same call itself, and reports the failure.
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

impl Answer {
    fn from_error(error: &client::Error, kubelet: SocketFile) -> Self {
        match error.status() {
            Some(status) if status.message().contains(ALREADY_CONNECTED) => {
                Self::Occupied { kubelet }
            }
            // With `Aborted`, a host says that it gave up on the call without deciding.
            Some(status) if status.code() != Code::Aborted => Self::Refused {
                reason: printable(status.message()),
            },
            _ => Self::Missing,
        }
    }
}
