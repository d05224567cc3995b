use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nodeplug_wire::Listener;
use tokio::task::JoinSet;

use super::{Status, devices};
use crate::daemon::agent::Agent;

pub(crate) async fn serve(listener: Listener, agent: Agent) {
    let router = Router::new()
        .route("/status", get(status))
        .route("/status/watch", get(watch))
        .route("/devices", get(devices::list))
        .route("/devices/allocate", post(devices::allocate))
        .route("/devices/release", post(devices::release))
        .route("/dra/prepare", post(devices::prepare))
        .route("/dra/unprepare", post(devices::unprepare))
        .with_state(agent);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            stream = listener.accept_raw() => {
                let service = TowerToHyperService::new(router.clone());
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn status(State(agent): State<Agent>) -> Json<Status> {
    Json(Status::of(&agent))
}

/// A whole status on one line, at once and after each batch of changes.
async fn watch(State(agent): State<Agent>) -> Body {
    let start = (agent.registry.subscribe(), agent, Instant::now());
    Body::from_stream(futures_util::stream::unfold(
        start,
        async |(mut changes, agent, earliest)| {
            changes.next().await;
            if earliest > Instant::now() {
                tokio::time::sleep_until(earliest.into()).await;
            }
            while changes.next().now_or_never().is_some() {}
            let started = Instant::now();
            let line = serde_json::to_string(&Status::of(&agent)).map(|json| json + "\n");
            // However many plugins there are, a watcher takes a tenth of the host's time at most.
            Some((line, (changes, agent, started + started.elapsed() * 10)))
        },
    ))
}
