//! Serves HTTP on a Unix socket, and limits the connections to a fraction of the process's file
//! descriptors.

use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::response::Response;
use futures_util::future::Either;
use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nodeplug_util::{Activity, Connections, connection_limit_per_kind};
use nodeplug_wire::Listener;
use tokio::sync::Semaphore;

use super::caller::Caller;

const BUSY_MESSAGE: &str = "the host is busy: too many other requests are in progress. \
                        Try again, or raise the host's limit on open files";

/// Determines which concurrency limit applies to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestClass {
    /// The request waits for no plugin, and is never rejected.
    Quick,
    /// The request may wait for a plugin.
    Slow,
    /// Like `Slow`, but the request may also use reserved capacity, so that hung requests cannot
    /// prevent a user from unmounting or releasing.
    Teardown,
}

/// One socket's routes, and how it rejects requests over the concurrency limit.
pub(super) struct Api {
    pub(super) router: Router,
    pub(super) classify: fn(&Request<Incoming>) -> RequestClass,
    /// Builds the response to a request that exceeds the limit. The argument is the error message.
    pub(super) busy_response: fn(&'static str) -> Response,
}

/// Serves until the future is dropped, which closes every connection. Each request gets its
/// [`Caller`] as an extension.
pub(super) async fn serve(listener: Listener, api: Api) -> Infallible {
    let slow_permits = Arc::new(Semaphore::new(2 * connection_limit_per_kind()));
    let teardown_reserve = Arc::new(Semaphore::new(connection_limit_per_kind() / 2));
    // This is more than the two semaphores allow together. The remaining connections are for
    // requests that are answered immediately, such as a ping.
    let mut connections = Connections::new(3 * connection_limit_per_kind());
    loop {
        let stream = listener.accept_raw().await;
        let (caller, stream) = (Caller::of(&stream), TokioIo::new(stream));
        let activity = Activity::default();

        // Each connection carries one request. `Connections` evicts idle connections when it is
        // full, so a connection counts as busy from the arrival of its request until it closes.
        // Otherwise a watch, whose response never ends, could be evicted.
        let router = TowerToHyperService::new(api.router.clone());
        let service_activity = activity.clone();
        let (slow_permits, teardown_reserve) = (slow_permits.clone(), teardown_reserve.clone());
        let request_guard = OnceLock::new();
        let permit = OnceLock::new();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(caller);
            request_guard.get_or_init(|| service_activity.begin_request());
            let class = (api.classify)(&request);
            let acquire = || match slow_permits.clone().try_acquire_owned() {
                Err(_) if class == RequestClass::Teardown => {
                    teardown_reserve.clone().try_acquire_owned()
                }
                result => result,
            };
            if class != RequestClass::Quick && permit.get_or_init(acquire).is_err() {
                return Either::Left(ready(Ok((api.busy_response)(BUSY_MESSAGE))));
            }
            Either::Right(router.call(request))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(stream, service);
        connections.add(activity, connection).await;
    }
}
