//! Serves gRPC on one connection.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::body::Body;
use tower_service::Service;

use super::authority::AcceptedStream;
use nodeplug_util::Activity;

/// A tonic service, or several services combined as `Routes`.
/// [`Listener::serve`](crate::Listener::serve) lists the same bounds in full, so that users can see
/// them in its documentation.
pub trait GrpcService:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + 'static
{
}

impl<S> GrpcService for S where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// How long a request in flight prevents its connection from being evicted as idle. The time is
/// limited because a client could send a request's headers and never send its body.
const MAX_EVICTION_PROTECTION: Duration = Duration::from_secs(15);

/// Serves the connection until the client disconnects or `closing` completes. `closing` returns how
/// long to wait for the calls in flight before the connection is closed.
pub(super) fn serve_connection(
    stream: UnixStream,
    service: impl GrpcService,
    activity: Activity,
    closing: impl Future<Output = Duration> + Send + 'static,
) -> impl Future<Output = hyper::Result<()>> + Send + 'static {
    let tonic_service = TowerToHyperService::new(service);
    let hyper_service = service_fn(move |request: Request<Incoming>| {
        let in_flight = activity.begin_request();
        let response = tonic_service.call(request.map(Body::new));
        async move {
            let mut response = pin!(response);
            if let Ok(response) = timeout(MAX_EVICTION_PROTECTION, &mut response).await {
                return response;
            }
            drop(in_flight);
            response.await
        }
    });

    async move {
        let io = TokioIo::new(AcceptedStream::new(stream));
        let builder = http2::Builder::new(TokioExecutor::new());
        let mut connection = pin!(builder.serve_connection(io, hyper_service));
        let deadline = tokio::select! {
            result = &mut connection => return result,
            deadline = closing => deadline,
        };

        connection.as_mut().graceful_shutdown();
        timeout(deadline, connection).await.unwrap_or(Ok(()))
    }
}
