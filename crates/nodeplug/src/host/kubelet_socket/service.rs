//! Answers a device plugin's `Register` call.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use nodeplug_wire::proto::device::registration_server::Registration;
use nodeplug_wire::proto::device::{Empty, KUBELET_SOCKET, RegisterRequest};
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;
use nodeplug_wire::rules;
use nodeplug_wire::text::printable;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};

use super::announcement::Announcement;
use crate::model::{Info, State};
use crate::registry::Registry;

/// How long a call waits for its registration status. The kubelet waits as long for the endpoint.
const DEADLINE: Duration = Duration::from_secs(10);
/// How often a call looks whether its endpoint has appeared.
const ENDPOINT_POLL_PERIOD: Duration = Duration::from_millis(10);

/// The `Registration` service of the device plugin API.
pub(super) struct Service {
    dir: PathBuf,
    announcements: mpsc::Sender<Announcement>,
    registry: Registry,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let request = request.into_inner();
        let Some(endpoint) = self.resolve(&request.endpoint) else {
            return Err(self.refuse_endpoint(&request));
        };
        let info = Info {
            kind: DEVICE_PLUGIN.into(),
            name: request.resource_name,
            endpoint: endpoint.clone(),
            versions: vec![request.version],
        };

        // A bad request is normally left for the handler to refuse, so that it shows in the
        // registry. It is refused here if it has no socket to be listed under, or if it would
        // displace the good plugin at that socket.
        let must_check_here = !endpoint.exists() || self.is_registered(&endpoint);
        if must_check_here
            && let Err(reason) = rules::check_device_plugin(&info.name, &info.versions)
        {
            return Err(Status::invalid_argument(printable(&reason)));
        }

        match timeout(DEADLINE, self.announce(info)).await {
            Ok(Ok(())) => Ok(Response::new(Empty {})),
            Ok(Err(status)) => Err(status),
            Err(_elapsed) => Err(Status::unavailable(self.explain_timeout(&endpoint))),
        }
    }
}

impl Service {
    pub(super) fn new(
        dir: PathBuf,
        announcements: mpsc::Sender<Announcement>,
        registry: Registry,
    ) -> Self {
        Self {
            dir,
            announcements,
            registry,
        }
    }

    /// The path of an endpoint, or `None` unless it can be a plugin's socket inside the directory.
    fn resolve(&self, endpoint: &str) -> Option<PathBuf> {
        // An absolute endpoint takes the place of the directory here.
        let path = self.dir.join(endpoint);
        let relative = path.strip_prefix(&self.dir).ok()?;
        if relative == "" || relative == KUBELET_SOCKET {
            return None;
        }

        let mut resolved = self.dir.clone();
        for component in relative.components() {
            let Component::Normal(name) = component else {
                return None;
            };
            resolved.push(name);
        }

        // A symlink may lead out of the directory. A file that is not there yet leads nowhere.
        if let Ok(real_path) = path.canonicalize()
            && let Ok(real_dir) = self.dir.canonicalize()
            && !real_path.starts_with(real_dir)
        {
            return None;
        }
        Some(resolved)
    }

    /// Logs the refusal too, since a plugin without a socket cannot show in the registry.
    fn refuse_endpoint(&self, request: &RegisterRequest) -> Status {
        let reason = printable(&format!(
            "the endpoint {:?} is no plugin's socket inside {}; send just the socket's file name",
            request.endpoint,
            self.dir.display()
        ));
        let name = printable(&request.resource_name);
        tracing::warn!(name, error = reason, "refused");
        Status::invalid_argument(reason)
    }

    fn is_registered(&self, endpoint: &Path) -> bool {
        let snapshot = self.registry.snapshot();
        let mut plugins = snapshot.plugins().iter();
        plugins.any(|plugin| plugin.path() == endpoint && plugin.state() == State::Registered)
    }

    /// Hands the plugin to the event loop, and waits for its registration status.
    async fn announce(&self, info: Info) -> tonic::Result<()> {
        // A plugin may call while it is still starting its server.
        while !is_socket(&info.endpoint) {
            sleep(ENDPOINT_POLL_PERIOD).await;
        }

        let (caller, status) = oneshot::channel();
        let announcement = Announcement::new(info, caller);
        // If the host has stopped, the announcement is dropped, which ends the wait below.
        let _ = self.announcements.send(announcement).await;
        match status.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(reason)) => Err(Status::invalid_argument(reason)),
            Err(_dropped) => Err(Status::aborted(
                "the endpoint was removed, or the host is stopping",
            )),
        }
    }

    /// Why a plugin has had no answer in time.
    fn explain_timeout(&self, endpoint: &Path) -> String {
        for plugin in self.registry.snapshot().plugins() {
            if plugin.path() == endpoint
                && let Some(error) = plugin.error()
            {
                return error.to_owned();
            }
        }
        printable(&format!(
            "nothing answers at {}; serve before calling Register",
            endpoint.display()
        ))
    }
}

fn is_socket(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
}
