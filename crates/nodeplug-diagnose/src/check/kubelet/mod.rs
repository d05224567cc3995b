//! The scripted kubelet: its directories, its `kubelet.sock`, and how it comes into contact with the plugin.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use nodeplug_wire::proto::device::device_plugin_client::DevicePluginClient;
use nodeplug_wire::proto::device::registration_server::{Registration, RegistrationServer};
use nodeplug_wire::proto::device::{Empty, KUBELET_SOCKET, ListAndWatchResponse, RegisterRequest};
use nodeplug_wire::proto::registration::registration_client::RegistrationClient;
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, PluginInfo, RegistrationStatus};
use nodeplug_wire::{Connection, FileId, Listener, is_listening};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

use crate::check::Root;
use crate::check::inspect::{self, Fault, FaultKind, call};
use crate::check::process::instance::Instance;

const POLL: Duration = Duration::from_millis(10);
pub(crate) const NOTIFY_DEADLINE: Duration = Duration::from_secs(5);
/// gRPC's default, which the kubelet keeps.
const MAX_LIST: usize = 4 << 20;

/// The plugin, as it has just made itself known.
pub(crate) struct Contact {
    pub(crate) socket: PathBuf,
    pub(crate) info: PluginInfo,
    /// It called `Register`, and serves no registration API.
    pub(crate) announced: bool,
    /// A device plugin's stream, which the kubelet holds open.
    pub(crate) stream: Option<(Streaming<ListAndWatchResponse>, Connection)>,
}

impl Contact {
    pub(crate) fn endpoint(&self) -> &Path {
        if self.info.endpoint.is_empty() {
            &self.socket
        } else {
            self.info.endpoint.as_ref()
        }
    }

    pub(crate) fn is_device_plugin(&self) -> bool {
        self.info.r#type == DEVICE_PLUGIN
    }

    pub(crate) async fn open_stream(
        &mut self,
        deadline: Duration,
    ) -> Result<ListAndWatchResponse, Fault> {
        let connection = Connection::dial(self.endpoint()).await?;
        let mut client =
            DevicePluginClient::new(connection.clone()).max_decoding_message_size(MAX_LIST);
        let first = async {
            let mut lists = client.list_and_watch(Empty {}).await?.into_inner();
            let list = lists
                .message()
                .await?
                .ok_or_else(|| Status::unknown("the stream ended with no list"))?;
            Ok(Response::new((list, lists)))
        };
        let (list, lists) = call("ListAndWatch", deadline, first).await?;
        self.stream = Some((lists, connection));
        Ok(list)
    }

    pub(crate) async fn confirm(&self) -> Result<(), Fault> {
        if self.announced {
            return Ok(());
        }
        let mut client = RegistrationClient::new(
            Connection::dial_as(&self.socket, &inspect::kubelet_authority(&self.socket)).await?,
        );
        let verdict = client.notify_registration_status(RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        });
        call("NotifyRegistrationStatus", NOTIFY_DEADLINE, verdict)
            .await
            .map(drop)
    }
}

pub(crate) struct Stage<'a> {
    root: &'a Root,
    command: Vec<String>,
    pub(crate) patience: Duration,
    /// The latest is last.
    pub(crate) instances: Vec<Instance>,
    pub(crate) last_words: Vec<String>,
    /// The registration sockets that this kubelet has dealt with.
    seen: HashSet<FileId>,
    announcements: mpsc::Receiver<Result<Contact, String>>,
    kubelet_socket: Option<AbortOnDropHandle<()>>,
}

impl<'a> Stage<'a> {
    pub(crate) fn set(
        root: &'a Root,
        command: Vec<String>,
        patience: Duration,
    ) -> anyhow::Result<Self> {
        let kubelet_socket = root.device_plugins.join(KUBELET_SOCKET);
        ensure!(
            !is_listening(&kubelet_socket),
            "a live kubelet owns {}; choose another directory",
            root.device_plugins.display()
        );
        let mut others = [root.registry(), root.device_plugins.clone()]
            .into_iter()
            .flat_map(|dir| sockets_below(&dir));
        if let Some(socket) = others.find(|socket| is_listening(socket)) {
            anyhow::bail!(
                "another plugin is serving {}; stop it, or choose another --root-dir",
                socket.display()
            );
        }
        for dir in [root.registry(), root.plugins(), root.device_plugins.clone()] {
            fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        let (instances, last_words, seen, kubelet_socket) = Default::default();
        let mut stage = Self {
            root,
            command,
            patience,
            instances,
            last_words,
            seen,
            announcements: mpsc::channel(1).1,
            kubelet_socket,
        };
        stage.restart_kubelet()?;
        Ok(stage)
    }

    /// As the real one, it forgets every plugin and clears the device plugin directory.
    pub(crate) fn restart_kubelet(&mut self) -> anyhow::Result<()> {
        self.seen.clear();
        sockets_below(&self.root.device_plugins)
            .iter()
            .for_each(|socket| drop(fs::remove_file(socket)));
        let (announce, announcements) = mpsc::channel(16);
        let serving = Listener::bind(self.root.device_plugins.join(KUBELET_SOCKET))?.serve(
            RegistrationServer::new(Service {
                announce,
                dir: self.root.device_plugins.clone(),
                patience: self.patience,
            }),
        );
        self.kubelet_socket = Some(AbortOnDropHandle::new(tokio::spawn(async {
            match serving.await {}
        })));
        self.announcements = announcements;
        Ok(())
    }

    pub(crate) fn start_plugin(&mut self) -> anyhow::Result<()> {
        while self.announcements.try_recv().is_ok() {}
        self.instances.push(Instance::start(&self.command)?);
        Ok(())
    }

    pub(crate) fn remove_sockets(&self) {
        let dirs = [
            self.root.registry(),
            self.root.plugins(),
            self.root.device_plugins.clone(),
        ];
        let stale = dirs
            .iter()
            .flat_map(|dir| sockets_below(dir))
            .filter(|socket| !is_listening(socket));
        stale.for_each(|socket| drop(fs::remove_file(socket)));
    }

    /// Waits for a new registration socket or a call to `Register`. The error says what happened instead.
    pub(crate) async fn next_contact(&mut self, wait: Duration) -> Result<Contact, String> {
        let deadline = Instant::now() + wait;
        let mut obstacle = format!("it did not register within {wait:?}");
        while Instant::now() < deadline {
            match self.announcements.try_recv() {
                Ok(Ok(contact)) => return Ok(contact),
                Ok(Err(refusal)) => obstacle = refusal,
                Err(_) => {}
            }
            for socket in sockets_below(&self.root.registry()) {
                let Some(file) = FileId::at(&socket)
                    .ok()
                    .filter(|file| !self.seen.contains(file))
                else {
                    continue;
                };
                match inspect::get_info(&socket, None, self.patience).await {
                    Ok(info) => {
                        self.seen.insert(file);
                        return Ok(Contact {
                            socket,
                            info,
                            announced: false,
                            stream: None,
                        });
                    }
                    Err(fault) if fault.kind == FaultKind::Dead => {}
                    Err(fault) => obstacle = fault.text,
                }
            }
            if let Some(status) = self.instances.last_mut().and_then(Instance::exit_status) {
                // Its last output may still be in the pipe.
                sleep(POLL).await;
                self.keep_last_words();
                return Err(format!("it exited ({status})"));
            }
            sleep(POLL).await;
        }
        Err(obstacle)
    }

    pub(crate) fn keep_last_words(&mut self) {
        self.last_words = self
            .instances
            .last()
            .map(Instance::last_lines)
            .unwrap_or_default();
    }
}

fn sockets_below(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let below = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() && entry.file_name() != "kubernetes.io" => {
            sockets_below(&entry.path())
        }
        _ => Vec::from_iter(Some(entry.path()).filter(|path| {
            path.metadata()
                .is_ok_and(|file| file.file_type().is_socket())
        })),
    };
    entries.flat_map(below).collect()
}

struct Service {
    announce: mpsc::Sender<Result<Contact, String>>,
    dir: PathBuf,
    patience: Duration,
}

#[tonic::async_trait]
impl Registration for Service {
    /// As the real one, it answers only once the endpoint has.
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let request = request.into_inner();
        // The kubelet joins even an absolute endpoint to its directory.
        let socket = self.dir.join(request.endpoint.trim_start_matches('/'));
        let too_early = format!(
            "it called Register while nothing served {}",
            socket.display()
        );
        let deadline = Instant::now() + self.patience;
        while inspect::ask_endpoint(DEVICE_PLUGIN, &socket, None, self.patience)
            .await
            .is_err_and(|fault| fault.kind != FaultKind::Failed)
        {
            if Instant::now() >= deadline {
                return Err(Status::unknown(too_early));
            }
            if self.announce.capacity() == self.announce.max_capacity() {
                let _ = self.announce.try_send(Err(too_early.clone()));
            }
            sleep(POLL).await;
        }
        let info = PluginInfo {
            r#type: DEVICE_PLUGIN.into(),
            name: request.resource_name,
            endpoint: String::new(),
            supported_versions: vec![request.version],
        };
        let contact = Contact {
            socket,
            info,
            announced: true,
            stream: None,
        };
        self.announce
            .try_send(Ok(contact))
            .map_err(|_| Status::resource_exhausted("too many calls"))?;
        Ok(Response::new(Empty {}))
    }
}
