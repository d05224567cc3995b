//! The host's side of the [control API](crate::control).

mod devices;
mod dra;
mod refusal;
mod status;

use axum::Router;
use axum::routing::{get, post};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nodeplug_wire::Listener;
use tokio::task::JoinSet;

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
        .with_state(agent);

    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            stream = listener.accept_raw() => {
                let stream = TokioIo::new(stream);
                let service = TowerToHyperService::new(router.clone());
                connections.spawn(http1::Builder::new().serve_connection(stream, service));
            }
            // A task that has ended takes memory until it is joined.
            Some(_) = connections.join_next() => {}
        }
    }
}
