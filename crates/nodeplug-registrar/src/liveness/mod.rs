//! A drop-in replacement for livenessprobe: `/healthz` reports the result of the driver's `Probe`.

mod checker;
mod metrics;
mod options;

use std::sync::Arc;

use nodeplug_util::http_probe::{self, Reply};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use checker::Checker;
use options::MetricsServer;
pub(crate) use options::{Options, TABLE};

const OK: u16 = 200;
const NOT_FOUND: u16 = 404;
const INTERNAL_ERROR: u16 = 500;

/// Runs until `shutdown` is cancelled. An error ends the program with status 1.
pub(crate) async fn serve(options: Options, shutdown: CancellationToken) -> Result<(), String> {
    let serving = shutdown.run_until_cancelled(serve_forever(options));
    serving.await.unwrap_or(Ok(()))
}

async fn serve_forever(options: Options) -> Result<(), String> {
    // Bind only after the driver has responded. Until then, probes fail because nothing is
    // listening.
    let checker = Arc::new(Checker::wait_for_driver(&options).await?);

    let mut routes = Routes {
        checker: checker.clone(),
        serves_health: true,
        metrics_path: None,
    };
    match &options.metrics_server {
        MetricsServer::None => {}
        MetricsServer::Shared => routes.metrics_path = Some(options.metrics_path),
        MetricsServer::Separate { address } => {
            let listener = bind("metrics", address).await?;
            let routes = Routes {
                checker,
                serves_health: false,
                metrics_path: Some(options.metrics_path),
            };
            tokio::spawn(routes.serve(listener));
        }
    }

    match bind("/healthz", &options.health_address).await {
        Ok(listener) => routes.serve(listener).await,
        // Only log the error, because upstream exits with status 0 if it cannot bind this address.
        Err(reason) => tracing::error!("{reason}"),
    }
    Ok(())
}

async fn bind(what: &str, address: &str) -> Result<TcpListener, String> {
    let listener = http_probe::bind(address).await.map_err(|error| {
        format!("cannot serve {what} on {address}: {error}; choose another address or port")
    })?;
    if let Ok(address) = listener.local_addr() {
        tracing::info!("serving {what} at address={address}");
    }
    Ok(listener)
}

/// The routes of one HTTP server.
#[derive(Clone)]
struct Routes {
    checker: Arc<Checker>,
    serves_health: bool,
    metrics_path: Option<String>,
}

impl Routes {
    async fn serve(self, listener: TcpListener) {
        http_probe::serve(listener, move |path| self.clone().respond(path)).await;
    }

    async fn respond(self, path: String) -> Reply {
        if self.serves_health && path == "/healthz" {
            return match self.checker.check().await {
                Ok(()) => Reply::text(OK, "ok"),
                Err(reason) => Reply::text(INTERNAL_ERROR, reason),
            };
        }
        if self.is_metrics_path(&path) {
            let text = self.checker.metrics.encode();
            return Reply::text(OK, text).content_type(metrics::CONTENT_TYPE);
        }
        Reply::text(NOT_FOUND, "not found")
    }

    fn is_metrics_path(&self, path: &str) -> bool {
        match &self.metrics_path {
            // In Go, a route that ends in a slash matches every path under it.
            Some(route) if route.ends_with('/') => path.starts_with(route),
            Some(route) => path == route,
            None => false,
        }
    }
}
