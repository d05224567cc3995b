//! Serves a plugin's own services, such as those of a CSI driver, on its endpoint.

use std::convert::Infallible;
use std::fmt;
use std::path::PathBuf;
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

/// Shorter than the 30 s that Kubernetes gives a terminating pod before it kills the pod.
pub(crate) const DEFAULT_DRAIN_DEADLINE: Duration = Duration::from_secs(25);

/// The socket on which a plugin serves its calls. It can also register the plugin, so that no
/// registrar sidecar is needed.
///
/// Unlike a stock tonic server, an endpoint accepts calls from Go clients, which send the socket's
/// path as the `:authority`. The endpoint's socket is bound again if it is removed, or if another
/// instance replaces it and then exits. Calls in flight are given time to finish, both at shutdown
/// and when a new instance takes over the path, so a rolling update does not interrupt a mount in
/// progress.
///
/// The directories of the endpoint and of the registration socket must exist. They are not created
/// automatically: in a pod they are volume mounts, and creating them would hide a missing mount.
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
    /// Creates an endpoint that will serve a [`csi::Service`](crate::csi::Service), any tonic
    /// service, or several services combined as `Routes`, at `path`.
    pub fn new(path: impl Into<PathBuf>, service: S) -> Self {
        Self {
            path: path.into(),
            service,
            drain_deadline: DEFAULT_DRAIN_DEADLINE,
            registration: None,
        }
    }

    /// Sets how long calls in flight may continue after the socket is removed or replaced. The
    /// default is 25 s. If a streaming call never ends, the endpoint waits for the full deadline.
    pub fn drain_within(mut self, deadline: Duration) -> Self {
        self.drain_deadline = deadline;
        self
    }

    /// Makes the endpoint also serve `registration`, on a socket in the host's registry directory.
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
    /// Dropping the future cancels the calls and leaves the socket files behind, as a crash does.
    ///
    /// # Errors
    ///
    /// The same as for [`Registration::run`], for either socket.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let endpoint_bound = SetOnce::new();
        let endpoint_stopped = SetOnce::new();
        let registration_stopped = SetOnce::new();

        let mut server = EndpointServer {
            service: self.service,
            drain: Drain::with_deadline(self.drain_deadline),
            endpoint_bound: &endpoint_bound,
        };
        // When either `serving` or `registering` ends, it stops the other, so that both remove
        // their sockets.
        let serving = async {
            let result = socket::keep_bound(&self.path, &mut server, async {
                registration_stopped.wait().await;
            })
            .await;
            let _ = endpoint_stopped.set(());
            result
        };
        let registering = async {
            let stop = async {
                tokio::select! {
                    () = shutdown => {}
                    _ = endpoint_stopped.wait() => {}
                }
            };
            let result = register_once_bound(self.registration, &endpoint_bound, stop).await;
            let _ = registration_stopped.set(());
            result
        };

        let (endpoint_result, registration_result) = tokio::join!(serving, registering);
        server.drain.wait_until_closed().await;
        endpoint_result.and(registration_result)
    }
}

/// Runs the registration, if any, once the endpoint is bound. Returns after `shutdown`, or when the
/// registration fails.
async fn register_once_bound(
    registration: Option<(Registration, PathBuf)>,
    endpoint_bound: &SetOnce<()>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let Some((registration, registry_dir)) = registration else {
        shutdown.await;
        return Ok(());
    };

    let mut shutdown = pin!(shutdown);
    tokio::select! {
        () = &mut shutdown => Ok(()),
        _ = endpoint_bound.wait() => registration.run(registry_dir, shutdown).await,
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
    endpoint_bound: &'a SetOnce<()>,
}

impl<S: GrpcService> SocketServer for EndpointServer<'_, S> {
    async fn serve(&mut self, listener: Listener) {
        // `set` fails harmlessly if the endpoint has been bound before.
        let _ = self.endpoint_bound.set(());
        self.drain.serve(listener, self.service.clone()).await;
    }
}
