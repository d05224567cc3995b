//! The scripted kubelet's view of a plugin, and the calls that it makes to the plugin.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nodeplug_util::FileId;
use nodeplug_util::backoff::Backoff;
use nodeplug_wire::client::limits::KUBELET_MAX_MESSAGE_BYTES;
use nodeplug_wire::client::{self, Client};
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::device::{Device, HEALTHY};
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, PluginInfo, RegistrationStatus};
use rustix::process::Pid;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::process::{is_running, program_name};
use nodeplug_wire::handshake::{self, CallFailure, Caller};

/// The back-off between calls to an endpoint that is not ready. The delays are short, because there
/// is only one plugin and a user is waiting for the result.
const ENDPOINT_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(10), Duration::from_millis(50));

/// How a plugin registers with the kubelet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mechanism {
    /// The plugin serves the registration API on a socket in `plugins_registry`, which the kubelet
    /// watches.
    Watcher,
    /// The plugin calls `Register` on `kubelet.sock`, and does not serve the registration API.
    KubeletSocket,
    /// The plugin does not register. It is a CSI driver that is checked without its registrar.
    CsiEndpoint,
}

/// Identifies a plugin across restarts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) plugin_type: String,
    pub(crate) mechanism: Mechanism,
}

/// The process that listens on a socket.
#[derive(Debug, Clone)]
pub(crate) struct Server {
    socket: PathBuf,
    file_id: Option<FileId>,
    /// `None` if the process is in a PID namespace that is not visible to us.
    pub(crate) pid: Option<Pid>,
    pub(crate) program: String,
}

impl Server {
    pub(crate) async fn listening_on(socket: &Path) -> Option<Self> {
        let connection = nodeplug_wire::connect(socket).await.ok()?;
        let pid = connection.peer_cred().ok()?.pid().and_then(Pid::from_raw);
        Some(Self {
            socket: socket.to_owned(),
            file_id: FileId::at(socket).ok(),
            pid,
            program: pid.and_then(program_name).unwrap_or("server".into()),
        })
    }

    /// Returns whether the server's socket file is still at its path.
    fn is_socket_unchanged(&self) -> bool {
        self.file_id.is_some() && self.file_id == FileId::at(&self.socket).ok()
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "{} (process {})", self.program, pid.as_raw_nonzero()),
            None => write!(
                f,
                "as far as we can tell, the process that served {}",
                self.socket.display()
            ),
        }
    }
}

/// A device plugin's `ListAndWatch` stream. A task reads it until either side closes it.
struct Stream {
    ended: CancellationToken,
    /// The time at which the plugin ended the stream. It is not set if we close the stream.
    ended_at: Arc<OnceLock<Instant>>,
    _reader: AbortOnDropHandle<()>,
}

/// A discovered plugin. Dropping it closes the kubelet's `ListAndWatch` stream, if there is one.
pub(crate) struct Plugin {
    pub(crate) mechanism: Mechanism,
    /// The registration socket, or the endpoint that the plugin named in `Register`.
    pub(crate) socket: PathBuf,
    pub(crate) info: PluginInfo,
    /// A device plugin's first device list.
    pub(crate) devices: Vec<Device>,
    /// The time at which the plugin was discovered.
    pub(crate) discovered_at: Instant,
    stream: Option<Stream>,
    /// The processes that were serving the socket and the endpoint when the plugin registered.
    servers: Vec<Server>,
}

impl Plugin {
    pub(super) fn new(mechanism: Mechanism, socket: PathBuf, info: PluginInfo) -> Self {
        Self {
            mechanism,
            socket,
            info,
            devices: Vec::new(),
            discovered_at: Instant::now(),
            stream: None,
            servers: Vec::new(),
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity {
            name: self.info.name.clone(),
            plugin_type: self.info.r#type.clone(),
            mechanism: self.mechanism,
        }
    }

    /// Returns the path of the plugin's socket, and the path of its endpoint if the two differ.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        let endpoint = Some(self.endpoint()).filter(|&path| path != self.socket);
        [self.socket.as_path()].into_iter().chain(endpoint)
    }

    pub(crate) async fn record_servers(&mut self) {
        let mut servers = Vec::new();
        for path in self.paths() {
            servers.extend(Server::listening_on(path).await);
        }
        self.servers = servers;
    }

    pub(crate) fn servers(&self) -> impl Iterator<Item = &Server> {
        self.servers.iter()
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.servers()
            .all(|server| server.pid.is_none_or(is_running))
    }

    pub(crate) fn server_at(&self, path: &Path) -> Option<&Server> {
        self.servers().find(|server| server.socket == path)
    }

    /// Returns whether `path` is still the same socket file as when the plugin registered.
    pub(crate) fn has_same_socket(&self, path: &Path) -> bool {
        self.server_at(path)
            .is_some_and(Server::is_socket_unchanged)
    }

    pub(crate) fn healthy_device_ids(&self) -> impl Iterator<Item = String> {
        let healthy = self
            .devices
            .iter()
            .filter(|device| device.health == HEALTHY);
        healthy.map(|device| device.id.clone())
    }

    /// Connects to the endpoint, with the kubelet's size limit for responses.
    pub(crate) async fn connect(&self, deadline: Duration) -> Result<Client, client::Error> {
        let client = Client::connect(self.endpoint()).await?;
        Ok(client
            .with_deadline(deadline)
            .with_size_limit(KUBELET_MAX_MESSAGE_BYTES))
    }

    pub(crate) fn endpoint(&self) -> &Path {
        handshake::endpoint_path(&self.info, &self.socket)
    }

    pub(crate) fn is_device_plugin(&self) -> bool {
        self.info.r#type == DEVICE_PLUGIN
    }

    /// Makes the kubelet's first call to the endpoint. Each attempt has the deadline
    /// `call_deadline`.
    ///
    /// A failed attempt is retried if `should_retry` returns true and `wait` has not elapsed. For a
    /// CSI driver, returns the `NodeGetInfo` response.
    pub(crate) async fn wait_for_endpoint(
        &self,
        wait: Duration,
        call_deadline: Duration,
        should_retry: impl Fn(&CallFailure) -> bool,
    ) -> Result<Option<NodeGetInfoResponse>, CallFailure> {
        let caller = Caller::with_deadline(call_deadline);
        let deadline = Instant::now() + wait;
        let mut backoff = ENDPOINT_BACKOFF;
        loop {
            let response = caller
                .probe_endpoint(&self.info.r#type, self.endpoint())
                .await;
            match &response {
                Err(failure) if Instant::now() < deadline && should_retry(failure) => {
                    sleep(backoff.next_delay()).await;
                }
                _ => return response,
            }
        }
    }

    /// Calls `NotifyRegistrationStatus`. Does nothing unless the plugin uses `plugins_registry`,
    /// because a plugin that called `Register` has already learned the result from the response.
    pub(crate) async fn notify_registered(&self) -> Result<(), CallFailure> {
        if self.mechanism != Mechanism::Watcher {
            return Ok(());
        }
        let authority = handshake::kubelet_authority(&self.socket);
        let client = Client::connect_with_authority(&self.socket, &authority).await?;
        let status = RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        };
        Ok(client.notify_registration_status(status).await?)
    }

    /// Opens `ListAndWatch` and keeps it open.
    pub(crate) async fn open_stream(&mut self, deadline: Duration) -> Result<(), CallFailure> {
        let (first_list, mut lists) = self.connect(deadline).await?.list_and_watch().await?;
        self.devices = first_list.devices;

        let ended = CancellationToken::new();
        let cancel_on_drop = ended.clone().drop_guard();
        let ended_at = Arc::<OnceLock<Instant>>::default();
        let end_time = ended_at.clone();
        let reader = tokio::spawn(async move {
            while let Ok(Some(_)) = lists.next().await {}
            end_time.get_or_init(Instant::now);
            drop(cancel_on_drop);
        });
        self.stream = Some(Stream {
            ended,
            ended_at,
            _reader: AbortOnDropHandle::new(reader),
        });
        Ok(())
    }

    pub(crate) fn close_stream(&mut self) {
        self.stream = None;
    }

    /// Returns a token that is cancelled when the stream ends, or `None` if the plugin has no
    /// stream.
    pub(crate) fn stream_end_token(&self) -> Option<CancellationToken> {
        self.stream.as_ref().map(|stream| stream.ended.clone())
    }

    /// Returns whether this instance registered while the stream of the `older` instance was still
    /// open.
    pub(crate) fn registered_before_stream_ended(&self, older: &Self) -> bool {
        let end = older.stream.as_ref().map(|stream| stream.ended_at.get());
        end.is_some_and(|end| end.is_none_or(|&end| self.discovered_at < end))
    }

    pub(crate) async fn stream_ends_within(&self, wait: Duration) -> bool {
        match self.stream_end_token() {
            Some(end) => timeout(wait, end.cancelled()).await.is_ok(),
            None => false,
        }
    }

    pub(crate) fn has_stream_ended(&self) -> bool {
        self.stream_end_token()
            .is_some_and(|end| end.is_cancelled())
    }
}
