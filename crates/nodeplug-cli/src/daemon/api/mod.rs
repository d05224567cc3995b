//! The server side of the [control API](crate::control).

mod devices;
mod dra;
mod error;
mod pods;
mod snapshots;
mod status;
mod volumes;

use std::convert::Infallible;

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use http::{Method, StatusCode};
use nodeplug_wire::Listener;

use super::agent::Agent;
use super::http::{self as server, Api, RequestClass};
use crate::control::routes;

/// Serves until the future is dropped, which closes every connection.
pub(super) async fn serve(listener: Listener, agent: Agent) -> Infallible {
    let router = Router::new()
        .route(routes::STATUS, get(status::show))
        .route(routes::WATCH_STATUS, get(status::watch))
        .route(routes::DEVICES, get(devices::list))
        .route(routes::ALLOCATE, post(devices::allocate))
        .route(routes::RELEASE, post(devices::release))
        .route(routes::PREPARE, post(dra::prepare))
        .route(routes::UNPREPARE, post(dra::unprepare))
        .route(
            routes::VOLUMES,
            get(volumes::list).post(volumes::list_selected),
        )
        .route(routes::VOLUME_BY_NAME, get(volumes::show))
        .route(routes::ADD_VOLUME, post(volumes::add))
        .route(routes::MOUNT, post(volumes::mount))
        .route(routes::UNMOUNT, post(volumes::unmount))
        .route(routes::EXPAND, post(volumes::expand))
        .route(routes::STATS, post(volumes::stats))
        .route(routes::REMOVE_VOLUME, post(volumes::remove))
        .route(routes::INSPECT, post(volumes::inspect))
        .route(routes::UPDATE_VOLUME, post(volumes::update))
        .route(routes::SNAPSHOTS, post(snapshots::list))
        .route(routes::CREATE_SNAPSHOT, post(snapshots::create))
        .route(routes::IMPORT_SNAPSHOT, post(snapshots::import))
        .route(routes::REMOVE_SNAPSHOT, post(snapshots::remove))
        .route(routes::MOUNT_POD, post(pods::mount))
        .route(routes::UNMOUNT_POD, post(pods::unmount))
        .route(routes::POD_STEPS, post(pods::steps))
        .route(routes::PING, get(async || ()))
        .with_state(agent);

    let api = Api {
        router,
        classify: |request| match request.uri().path() {
            routes::RELEASE
            | routes::UNPREPARE
            | routes::UNMOUNT
            | routes::UNMOUNT_POD
            | routes::REMOVE_SNAPSHOT
            | routes::REMOVE_VOLUME => RequestClass::Teardown,
            routes::WATCH_STATUS => RequestClass::Slow,
            _ if request.method() == Method::POST => RequestClass::Slow,
            _ => RequestClass::Quick,
        },
        busy_response: |reason| (StatusCode::SERVICE_UNAVAILABLE, reason).into_response(),
    };
    server::serve(listener, api).await
}
