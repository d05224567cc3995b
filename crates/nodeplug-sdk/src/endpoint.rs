//! Serves a plugin's own services, such as those of a CSI driver, on its endpoint.

use std::convert::Infallible;
use std::path::Path;

use nodeplug_wire::Listener;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::{Request, Response};

use crate::error::Error;
use crate::socket::{self, SocketServer};

/// Serves a tonic service, or several as `Routes`, at `path` until `shutdown` completes, and then
/// removes the socket.
///
/// Go clients can call it. It is bound again if it is removed, or after a replacement has come and
/// gone. Dropping the future leaves the file behind, as a crash does.
///
/// # Errors
///
/// - [`Error::Bind`] if the first bind fails, or a file that is not a socket takes the path later.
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
    socket::keep_bound(path.as_ref(), EndpointServer { service }, shutdown).await
}

struct EndpointServer<S> {
    service: S,
}

impl<S> SocketServer for EndpointServer<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
{
    async fn serve(&mut self, listener: Listener) {
        listener.serve(self.service.clone()).await;
    }
}
