//! Serves HTTP on a Unix socket, within a share of the process's file descriptors.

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
use nodeplug_util::{Activity, Connections, connection_share};
use nodeplug_wire::Listener;
use tokio::sync::Semaphore;

const TOO_BUSY: &str = "the host is busy: too many other requests are in progress. \
                        Try again, or raise its limit on open files";

/// Determines which concurrency limit applies to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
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
    pub(super) classify: fn(&Request<Incoming>) -> Class,
    /// Builds the response to a request over the limit, from the reason.
    pub(super) too_busy: fn(&'static str) -> Response,
}

/// Serves until the future is dropped, which closes every connection.
pub(super) async fn serve(listener: Listener, api: Api) -> Infallible {
    let long_requests = Arc::new(Semaphore::new(2 * connection_share()));
    let teardown_reserve = Arc::new(Semaphore::new(connection_share() / 2));
    // The remaining connections are for requests that are answered immediately, such as a ping.
    let mut connections = Connections::new(3 * connection_share());
    loop {
        let stream = TokioIo::new(listener.accept_raw().await);
        let activity = Activity::default();

        // Each connection carries one request. It counts as busy from the arrival of that request
        // until it closes, because the response to a watch never ends.
        let router = TowerToHyperService::new(api.router.clone());
        let own_activity = activity.clone();
        let (long_requests, teardown_reserve) = (long_requests.clone(), teardown_reserve.clone());
        let in_flight = OnceLock::new();
        let permit = OnceLock::new();
        let service = service_fn(move |request| {
            in_flight.get_or_init(|| own_activity.begin_request());
            let class = (api.classify)(&request);
            let acquire = || match long_requests.clone().try_acquire_owned() {
                Err(_) if class == Class::Teardown => teardown_reserve.clone().try_acquire_owned(),
                result => result,
            };
            if class != Class::Quick && permit.get_or_init(acquire).is_err() {
                return Either::Left(ready(Ok((api.too_busy)(TOO_BUSY))));
            }
            Either::Right(router.call(request))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(stream, service);
        connections.add(activity, connection).await;
    }
}
