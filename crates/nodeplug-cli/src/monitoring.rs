//! The HTTP server for `/metrics`, `/healthz` and `/readyz`.

use std::future;

use anyhow::Context;
use nodeplug_util::http_probe::{self, Reply};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Provides the readiness and the metrics that the server reports.
pub(crate) trait StatusSource: Clone + Send + 'static {
    fn why_not_ready(&self) -> Option<String>;

    /// Builds all metrics at each scrape, so that the measured code does not depend on the metrics
    /// library.
    fn metrics(&self) -> Registry;

    /// Returns further metrics, which are already in the text format.
    fn encoded_metrics(&self) -> String {
        String::new()
    }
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
pub(crate) async fn serve(listener: TcpListener, source: impl StatusSource) {
    http_probe::serve(listener, move |path| {
        future::ready(handle_request(&path, &source))
    })
    .await;
}

fn handle_request(path: &str, source: &impl StatusSource) -> Reply {
    match path {
        "/healthz" => Reply::text(200, "ok"),
        "/readyz" => match source.why_not_ready() {
            None => Reply::text(200, "ok"),
            Some(reason) => Reply::text(503, reason),
        },
        "/metrics" => {
            let mut text = source.encoded_metrics();
            match prometheus_client::encoding::text::encode(&mut text, &source.metrics()) {
                Ok(()) => Reply::text(200, text).content_type(OPENMETRICS),
                Err(error) => Reply::text(500, error.to_string()),
            }
        }
        _ => Reply::text(404, "try /metrics, /healthz or /readyz"),
    }
}
