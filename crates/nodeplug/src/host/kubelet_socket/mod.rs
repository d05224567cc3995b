//! `kubelet.sock`, on which most device plugins announce themselves.

use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use nodeplug_wire::client::limits::MAX_MESSAGE;
use nodeplug_wire::proto::device::registration_server::{Registration, RegistrationServer};
use nodeplug_wire::proto::device::{Empty, KUBELET_SOCKET, RegisterRequest};
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;
use nodeplug_wire::text::{printable, with_causes};
use nodeplug_wire::{Listener, SocketFile, is_listening, rules};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status};

use crate::model::{Info, Verdict};
use crate::{PluginStatus, Registry, State};

/// As long as the kubelet waits for the endpoint.
const DEADLINE: Duration = Duration::from_secs(10);
const REBIND_DELAY: Duration = Duration::from_secs(1);

/// A plugin that has said what `GetInfo` would say, and waits for the verdict. Its endpoint is its socket.
#[derive(Debug)]
pub(super) struct Announcement {
    pub(super) info: Info,
    pub(super) verdict: oneshot::Sender<Verdict>,
}

/// Serves the socket, and starts afresh whenever it is removed.
pub(super) async fn serve(
    dir: PathBuf,
    announcements: mpsc::Sender<Announcement>,
    registry: Registry,
) -> Infallible {
    let service = RegistrationServer::new(Service {
        dir: dir.clone(),
        announcements,
        registry,
    })
    .max_decoding_message_size(MAX_MESSAGE);
    let mut failing = false;
    loop {
        match take_over(&dir) {
            Ok(listener) => {
                failing = false;
                let file = Removed(listener.file());
                tokio::select! {
                    never = listener.serve(service.clone()) => return never,
                    () = file.0.displaced() => {}
                }
            }
            Err(reason) if !std::mem::replace(&mut failing, true) => {
                tracing::warn!("device plugins cannot register: {reason}")
            }
            Err(_) => {}
        }
        tokio::time::sleep(REBIND_DELAY).await;
    }
}

/// Losing their sockets is the only sign that plugins get to register again.
fn take_over(dir: &Path) -> Result<Listener, String> {
    let socket = dir.join(KUBELET_SOCKET);
    if is_listening(&socket) {
        return Err(format!("another process has taken {}", socket.display()));
    }
    let entries = fs::create_dir_all(dir)
        .and_then(|()| fs::read_dir(dir))
        .map_err(|error| format!("{}: {error}", dir.display()))?;
    for entry in entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()))
    {
        if let Err(error) = fs::remove_file(entry.path()) {
            tracing::warn!(path = ?entry.path(), "cannot remove an old socket, so its plugin may not register again: {error}");
        }
    }
    Listener::bind(socket).map_err(|error| with_causes(&error))
}

struct Removed(SocketFile);

impl Drop for Removed {
    fn drop(&mut self) {
        // The next host clears it otherwise.
        let _ = self.0.remove();
    }
}

struct Service {
    dir: PathBuf,
    announcements: mpsc::Sender<Announcement>,
    registry: Registry,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let request = request.into_inner();
        let endpoint = self.resolve(&request.endpoint).inspect_err(|status| {
            tracing::warn!(
                name = printable(&request.resource_name),
                error = status.message(),
                "refused"
            );
        })?;
        let info = Info {
            kind: DEVICE_PLUGIN.into(),
            name: request.resource_name,
            endpoint: endpoint.clone(),
            versions: vec![request.version],
        };
        // A bad request goes on, so that it shows in the registry, unless it has no socket or would displace a good one.
        let is_serving = |plugin: &PluginStatus| {
            plugin.path() == endpoint && plugin.state() == State::Registered
        };
        if !endpoint.exists() || self.registry.snapshot().plugins().iter().any(is_serving) {
            rules::check_device_plugin(&info.name, &info.versions)
                .map_err(|reason| Status::invalid_argument(printable(&reason)))?;
        }
        match tokio::time::timeout(DEADLINE, self.announce(info)).await {
            Ok(Some(Ok(()))) => Ok(Response::new(Empty {})),
            Ok(Some(Err(reason))) => Err(Status::invalid_argument(reason)),
            Ok(None) => Err(Status::aborted(
                "the endpoint was removed, or the host is stopping",
            )),
            Err(_) => Err(Status::unavailable(self.obstacle(&endpoint))),
        }
    }
}

impl Service {
    fn resolve(&self, endpoint: &str) -> tonic::Result<PathBuf> {
        let path = self.dir.join(endpoint);
        let below = path.strip_prefix(&self.dir).ok().filter(|below| {
            below
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
        });
        let escapes_by_link = path.canonicalize().is_ok_and(|real| {
            self.dir
                .canonicalize()
                .is_ok_and(|dir| !real.starts_with(dir))
        });
        match below {
            Some(below) if !escapes_by_link && below != "" && below != KUBELET_SOCKET => {
                Ok(self.dir.join(PathBuf::from_iter(below)))
            }
            _ => Err(Status::invalid_argument(printable(&format!(
                "the endpoint {endpoint:?} is no plugin's socket inside {}; send just the socket's file name",
                self.dir.display()
            )))),
        }
    }

    async fn announce(&self, info: Info) -> Option<Verdict> {
        // A plugin may call while it is still starting its server.
        while !fs::metadata(&info.endpoint).is_ok_and(|file| file.file_type().is_socket()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let (verdict, answer) = oneshot::channel();
        self.announcements
            .send(Announcement { info, verdict })
            .await
            .ok()?;
        answer.await.ok()
    }

    fn obstacle(&self, endpoint: &Path) -> String {
        let snapshot = self.registry.snapshot();
        let error = snapshot
            .plugins()
            .iter()
            .filter(|plugin| plugin.path() == endpoint)
            .find_map(|plugin| plugin.error());
        error.map_or_else(
            || {
                printable(&format!(
                    "nothing answers at {}; serve before calling Register",
                    endpoint.display()
                ))
            },
            Into::into,
        )
    }
}
