//! The host's side of the [control API](crate::control).

mod devices;
mod dra;
mod refusal;
mod status;

use std::future::ready;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::future::Either;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nodeplug_wire::{Activity, Connections, Listener, connection_share};
use tokio::sync::Semaphore;

use super::agent::Agent;
use crate::control::routes;

/// Serves until the future is dropped, which closes every connection.
pub(super) async fn serve(listener: Listener, agent: Agent) {
    let router = Router::new()
        .route(routes::STATUS, get(status::show))
        .route(routes::WATCH_STATUS, get(status::watch))
        .route(routes::DEVICES, get(devices::list))
        .route(routes::ALLOCATE, post(devices::allocate))
        .route(routes::RELEASE, post(devices::release))
        .route(routes::PREPARE, post(dra::prepare))
        .route(routes::UNPREPARE, post(dra::unprepare))
        .route(routes::PING, get(async || ()))
        .with_state(agent);

    let long_requests = Arc::new(Semaphore::new(2 * connection_share()));
    // The third share is for requests that are answered at once, such as a client's ping.
    let mut connections = Connections::new(3 * connection_share());
    loop {
        let stream = TokioIo::new(listener.accept_raw().await);
        let activity = Activity::default();

        // A connection carries one request, and is busy from then on: a watch never ends.
        let router = TowerToHyperService::new(router.clone());
        let own_activity = activity.clone();
        let long_requests = long_requests.clone();
        let in_flight = OnceLock::new();
        let permit = OnceLock::new();
        let service = service_fn(move |request| {
            in_flight.get_or_init(|| own_activity.begin_request());
            let acquire = || long_requests.clone().try_acquire_owned();
            if may_take_long(&request) && permit.get_or_init(acquire).is_err() {
                return Either::Left(ready(Ok(too_busy())));
            }
            Either::Right(router.call(request))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(stream, service);
        connections.add(activity, connection).await;
    }
}

fn may_take_long(request: &Request<Incoming>) -> bool {
    request.method() == Method::POST || request.uri().path() == routes::WATCH_STATUS
}

fn too_busy() -> Response {
    let message = "the host is busy: too many other requests are under way. \
                   Try again, or raise its limit on open files";
    (StatusCode::SERVICE_UNAVAILABLE, message).into_response()
}
