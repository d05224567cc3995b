//! The HTTP server for `/metrics`, `/healthz` and `/readyz`.

use std::future;

use anyhow::Context;
use nodeplug_util::http_probe::{self, Reply};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The source of the server's readiness and metrics.
pub(crate) trait Monitored: Clone + Send + 'static {
    fn why_not_ready(&self) -> Option<String>;

    /// Builds all metrics at each scrape, so that the measured code does not depend on the metrics
    /// library.
    fn metrics(&self) -> Registry;
}

pub(crate) async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let listener = http_probe::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another --metrics-address"))?;
    // With port 0, this log line is how a user learns which port was chosen.
    tracing::info!(address = %listener.local_addr()?, "serving metrics");
    Ok(listener)
}

/// Serves until the future is dropped.
pub(crate) async fn serve(listener: TcpListener, subject: impl Monitored) {
    http_probe::serve(listener, move |path| future::ready(answer(&path, &subject))).await;
}

fn answer(path: &str, subject: &impl Monitored) -> Reply {
    match path {
        "/healthz" => Reply::text(200, "ok"),
        "/readyz" => match subject.why_not_ready() {
            None => Reply::text(200, "ok"),
            Some(reason) => Reply::text(503, reason),
        },
        "/metrics" => {
            let mut text = String::new();
            match prometheus_client::encoding::text::encode(&mut text, &subject.metrics()) {
                Ok(()) => Reply::text(200, text).content_type(OPENMETRICS),
                Err(error) => Reply::text(500, error.to_string()),
            }
        }
        _ => Reply::text(404, "try /metrics, /healthz or /readyz"),
    }
}
