//! Serves a plugin's own services, such as those of a CSI driver, on its endpoint.

use std::convert::Infallible;
use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use nodeplug_wire::{Drain, GrpcService, Listener};
use tokio::sync::SetOnce;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::{Request, Response};

use crate::error::Error;
use crate::registration::Registration;
use crate::socket::{self, SocketServer};

/// Serves a tonic service, or several as `Routes`, at `path` until `shutdown` completes, and then
/// removes the socket.
///
/// Go clients can call it. It is bound again if it is removed, or after a replacement has come and
/// gone. Calls in flight are cut off when the socket goes: an [`Endpoint`] lets them finish.
/// Dropping the future leaves the file behind, as a crash does.
///
/// # Errors
///
/// - [`Error::Bind`] if the first bind fails, or a file that is not a socket takes the path later.
///   The directory has to exist. In a pod it is a mount, and one that we made would hide its lack.
/// - [`Error::Remove`] if the socket cannot be removed at shutdown.
///
/// # Examples
///
/// ```no_run
/// use nodeplug_sdk::proto::csi::node_server::{Node, NodeServer};
///
/// # async fn example(driver: impl Node) -> Result<(), nodeplug_sdk::Error> {
/// let endpoint = "/var/lib/kubelet/plugins/disk.example.com/csi.sock";
/// nodeplug_sdk::serve(endpoint, NodeServer::new(driver), std::future::pending()).await
/// # }
/// ```
pub async fn serve<S>(
    path: impl AsRef<Path>,
    service: S,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
{
    let endpoint = Endpoint::new(path.as_ref(), service).drain_within(Duration::ZERO);
    endpoint.run(shutdown).await
}

/// Under the 30 s after which Kubernetes kills a pod that it has asked to stop.
pub(crate) const DEFAULT_DRAIN_DEADLINE: Duration = Duration::from_secs(25);

/// The socket on which a plugin does its work, with its registration if it needs no registrar.
///
/// It serves as [`serve`] does, but lets the calls in flight finish: at shutdown, and when a new
/// instance takes the path. A rolling update then breaks no mount that is half done.
///
/// The directories of the endpoint and of the registration have to exist.
///
/// ```no_run
/// use nodeplug_sdk::{Endpoint, Registration, csi};
///
/// # async fn example(driver: impl csi::Driver) -> Result<(), nodeplug_sdk::Error> {
/// let name = "disk.example.com";
/// let path = "/var/lib/kubelet/plugins/disk.example.com/csi.sock";
///
/// Endpoint::new(path, csi::Service::new(name, "1.2.0", driver))
///     .register(Registration::csi(name, path), "/var/lib/kubelet/plugins_registry")
///     .run(std::future::pending())
///     .await
/// # }
/// ```
#[must_use]
pub struct Endpoint<S> {
    path: PathBuf,
    service: S,
    drain_deadline: Duration,
    registration: Option<(Registration, PathBuf)>,
}

impl<S> Endpoint<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
{
    /// Will serve a [`csi::Service`](crate::csi::Service), or any tonic service, at `path`.
    pub fn new(path: impl Into<PathBuf>, service: S) -> Self {
        Self {
            path: path.into(),
            service,
            drain_deadline: DEFAULT_DRAIN_DEADLINE,
            registration: None,
        }
    }

    /// How long calls in flight may go on once the socket has gone. The default is 25 s. A stream
    /// that never ends uses up the whole time.
    pub fn drain_within(mut self, deadline: Duration) -> Self {
        self.drain_deadline = deadline;
        self
    }

    /// Also runs `registration` in the host's registry directory.
    ///
    /// A host calls the endpoint as soon as it finds the registration, so the endpoint is bound
    /// first and removed last.
    pub fn register(
        mut self,
        registration: Registration,
        registry_dir: impl Into<PathBuf>,
    ) -> Self {
        self.registration = Some((registration, registry_dir.into()));
        self
    }

    /// Serves until `shutdown` completes, removes the sockets, and waits for the calls in flight.
    ///
    /// Dropping the future cuts the calls off and leaves the files behind, as a crash does.
    ///
    /// # Errors
    ///
    /// Those of [`serve`] and of [`Registration::run`].
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let bound = SetOnce::new();
        let unbound = SetOnce::new();
        let deregistered = SetOnce::new();

        let mut server = EndpointServer {
            service: self.service,
            drain: Drain::within(self.drain_deadline),
            bound: &bound,
        };
        // Whichever of the two ends first ends the other, so that each removes its socket.
        let serving = async {
            let result = socket::keep_bound(&self.path, &mut server, async {
                deregistered.wait().await;
            })
            .await;
            let _ = unbound.set(());
            result
        };
        let registering = async {
            let stop = async {
                tokio::select! {
                    () = shutdown => {}
                    _ = unbound.wait() => {}
                }
            };
            let result = register_once_bound(self.registration, &bound, stop).await;
            let _ = deregistered.set(());
            result
        };

        let (served, registered) = tokio::join!(serving, registering);
        server.drain.finished().await;
        served.and(registered)
    }
}

/// Returns after `shutdown`, or with the registration's error.
async fn register_once_bound(
    registration: Option<(Registration, PathBuf)>,
    bound: &SetOnce<()>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let Some((registration, registry_dir)) = registration else {
        shutdown.await;
        return Ok(());
    };

    let mut shutdown = pin!(shutdown);
    tokio::select! {
        () = &mut shutdown => Ok(()),
        _ = bound.wait() => registration.run(registry_dir, shutdown).await,
    }
}

impl<S> fmt::Debug for Endpoint<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

struct EndpointServer<'a, S> {
    service: S,
    drain: Drain,
    bound: &'a SetOnce<()>,
}

impl<S: GrpcService> SocketServer for EndpointServer<'_, S> {
    async fn serve(&mut self, listener: Listener) {
        // This fails for every socket but the first, and changes nothing then.
        let _ = self.bound.set(());
        self.drain.serve(listener, self.service.clone()).await;
    }
}
