//! Handles a device plugin's `Register` call.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_util::text::printable;
use nodeplug_wire::proto::device::registration_server::Registration;
use nodeplug_wire::proto::device::{Empty, KUBELET_SOCKET, RegisterRequest};
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;
use nodeplug_wire::rules;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};

use super::announcement::Announcement;
use crate::discovery::FileStamp;
use crate::model::{Info, State};
use crate::registry::Registry;
use crate::runtime::may_log;

/// How long a `Register` call waits for its registration status. The kubelet waits the same time
/// for the plugin's endpoint.
const DEADLINE: Duration = Duration::from_secs(10);
/// How often a call checks whether its endpoint has appeared.
const ENDPOINT_POLL_PERIOD: Duration = Duration::from_millis(10);
/// The maximum number of concurrent calls. A single connection can carry hundreds.
const MAX_CALLS: usize = 256;

/// The `Registration` service of the device plugin API.
pub(super) struct Service {
    dir: PathBuf,
    announcements: mpsc::Sender<Announcement>,
    registry: Registry,
    call_permits: Semaphore,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let Ok(_permit) = self.call_permits.try_acquire() else {
            return Err(Status::unavailable(
                "too many plugins are registering; try again",
            ));
        };
        let request = request.into_inner();
        let endpoint = rules::resolve_device_endpoint(&self.dir, &request.endpoint);
        let exists = match self.check_endpoint(&request.endpoint, &endpoint).await {
            Ok(exists) => exists,
            Err(problem) => return Err(refuse_endpoint(&request, &problem)),
        };
        let info = Info {
            kind: DEVICE_PLUGIN.into(),
            name: request.resource_name,
            endpoint: endpoint.clone(),
            versions: vec![request.version],
        };

        // Normally the handler refuses an invalid request, so that the failure shows in the
        // registry. Refuse it here instead in two cases. If its socket does not exist, the registry
        // cannot list the failure. If a plugin is already registered at that socket, the invalid
        // request would displace that plugin.
        let must_check_here = !exists || self.is_registered(&endpoint);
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
            call_permits: Semaphore::new(MAX_CALLS),
        }
    }

    /// Returns whether the endpoint exists. The error explains why the path is not a valid
    /// endpoint.
    async fn check_endpoint(
        &self,
        requested_endpoint: &str,
        endpoint: &Path,
    ) -> Result<bool, String> {
        // Unlike the kubelet, we follow neither `..` nor a symlink out of the directory.
        let outside_error = format!("is not a plugin socket inside {}", self.dir.display());
        let is_inside = endpoint.starts_with(&self.dir) && endpoint != self.dir;
        if !is_inside || endpoint == self.dir.join(KUBELET_SOCKET) {
            return Err(outside_error);
        }

        let (dir, path) = (self.dir.clone(), endpoint.to_owned());
        match disk::run(endpoint, move || resolves_inside(&dir, &path)).await {
            Ok(Some(true)) => Ok(true),
            Ok(Some(false)) => Err(outside_error),
            // The plugin sent a full path instead of a file name. The kubelet would append that
            // path to the directory, wait 10 s for a socket there, and not explain the mistake.
            Ok(None) if Path::new(requested_endpoint).starts_with(&self.dir) => Err(format!(
                "is appended to the plugin directory, as in the kubelet, and so becomes {}",
                endpoint.display()
            )),
            Ok(None) => Ok(false),
            Err(error) => Err(format!("cannot be checked: {error}")),
        }
    }

    fn is_registered(&self, endpoint: &Path) -> bool {
        let snapshot = self.registry.snapshot();
        let mut plugins = snapshot.plugins().iter();
        plugins.any(|plugin| plugin.path() == endpoint && plugin.state() == State::Registered)
    }

    /// Sends the plugin to the event loop, and waits for its registration status.
    async fn announce(&self, info: Info) -> tonic::Result<()> {
        // A plugin may call `Register` while it is still starting its server.
        let stamp = loop {
            match disk::metadata(&info.endpoint).await {
                Ok(metadata) if metadata.file_type().is_socket() => {
                    break FileStamp::from_metadata(&metadata);
                }
                _ => sleep(ENDPOINT_POLL_PERIOD).await,
            }
        };

        let (reply_sender, reply_receiver) = oneshot::channel();
        let announcement = Announcement::new(info, stamp, reply_sender);
        // If the host has stopped, the announcement is dropped, which ends the wait below.
        let _ = self.announcements.send(announcement).await;
        match reply_receiver.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(reason)) => Err(Status::invalid_argument(reason)),
            Err(_dropped) => Err(Status::aborted(
                "the endpoint was removed, or the host is stopping",
            )),
        }
    }

    /// Returns the error message for a `Register` call that timed out.
    fn explain_timeout(&self, endpoint: &Path) -> String {
        for plugin in self.registry.snapshot().plugins() {
            if plugin.path() == endpoint
                && let Some(error) = plugin.error()
            {
                return error.to_owned();
            }
        }
        printable(&format!(
            "no response from {}; start serving before calling Register",
            endpoint.display()
        ))
    }
}

/// Returns whether `path` is inside `dir` after resolving symlinks, or `None` if it cannot be
/// resolved yet.
#[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
fn resolves_inside(dir: &Path, path: &Path) -> Option<bool> {
    Some(
        path.canonicalize()
            .ok()?
            .starts_with(dir.canonicalize().ok()?),
    )
}

/// Builds the error for an invalid endpoint. It also logs the refusal, because a plugin without a
/// socket cannot appear in the registry.
fn refuse_endpoint(request: &RegisterRequest, problem: &str) -> Status {
    let reason = printable(&format!(
        "the endpoint {:?} {problem}; send just the socket's file name",
        request.endpoint
    ));
    let name = printable(&request.resource_name);
    if may_log(&name) {
        tracing::warn!(name, error = reason, "refused");
    }
    Status::invalid_argument(reason)
}
