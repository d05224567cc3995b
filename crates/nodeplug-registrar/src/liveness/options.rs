//! Interprets livenessprobe's command line.

use std::path::PathBuf;
use std::time::Duration;

use crate::command_line::{self, EarlyExit, Flag, FlagTable, Logging, invalid_config};
use crate::go_flags::{Flags, Kind};

// The defaults are upstream's.
const DEFAULT_HEALTH_PORT: &str = "9808";
const DEFAULT_METRICS_PATH: &str = "/metrics";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) const TABLE: FlagTable = FlagTable {
    summary: "Serves the result of a CSI driver's Probe call at /healthz.",
    upstream_name: "livenessprobe",
    supported: &[
        Flag {
            name: "http-endpoint",
            kind: Kind::Text,
            help: "Serve /healthz and the metrics on this address, such as :9808",
        },
        Flag {
            name: "health-port",
            kind: Kind::Text,
            help: "Without -http-endpoint, serve /healthz on this port (default 9808)",
        },
        Flag {
            name: "metrics-address",
            kind: Kind::Text,
            help: "Without -http-endpoint, serve the metrics on this address",
        },
        Flag {
            name: "metrics-path",
            kind: Kind::Text,
            help: "The HTTP path of the metrics (default /metrics)",
        },
        Flag {
            name: "probe-timeout",
            kind: Kind::Duration,
            help: "The timeout for connecting to the driver and calling Probe (default 3s)",
        },
    ],
    ignored: &[],
};

#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) driver_socket: PathBuf,
    pub(crate) health_address: String,
    pub(crate) metrics_server: MetricsServer,
    pub(crate) metrics_path: String,
    /// The value of `-probe-timeout`. It is never zero.
    pub(crate) timeout: Duration,
    pub(crate) logging: Logging,
}

/// Where the metrics are served.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum MetricsServer {
    None,
    /// On the same server as `/healthz`.
    Shared,
    Separate {
        address: String,
    },
}

impl Options {
    pub(crate) fn parse(args: impl IntoIterator<Item = String>) -> Result<Self, EarlyExit> {
        let (flags, logging) = command_line::parse(args, &TABLE)?;
        let metrics_path = flags.text("metrics-path").unwrap_or(DEFAULT_METRICS_PATH);
        let health_address = health_address(&flags)?;
        let metrics_server = metrics_server(&flags)?;
        check_metrics_path(metrics_path, &metrics_server)?;
        Ok(Self {
            health_address,
            metrics_server,
            metrics_path: metrics_path.into(),
            driver_socket: command_line::driver_socket(&flags)?,
            timeout: command_line::timeout_or_default(&flags, "probe-timeout", DEFAULT_TIMEOUT),
            logging,
        })
    }
}

fn health_address(flags: &Flags) -> Result<String, EarlyExit> {
    let port = flags.text("health-port").unwrap_or(DEFAULT_HEALTH_PORT);
    match flags.non_empty_text("http-endpoint") {
        None => Ok(format!(":{port}")),
        // Upstream cannot tell an explicit `-health-port=9808` from the default, so it accepts that
        // flag together with `-http-endpoint`.
        Some(address) if port == DEFAULT_HEALTH_PORT => Ok(address.into()),
        Some(_) => Err(invalid_config(
            "specify only one of -health-port and -http-endpoint",
        )),
    }
}

fn metrics_server(flags: &Flags) -> Result<MetricsServer, EarlyExit> {
    let http_endpoint = flags.non_empty_text("http-endpoint");
    match (http_endpoint, flags.non_empty_text("metrics-address")) {
        (None, None) => Ok(MetricsServer::None),
        (Some(_), None) => Ok(MetricsServer::Shared),
        (None, Some(address)) => Ok(MetricsServer::Separate {
            address: address.into(),
        }),
        (Some(_), Some(_)) => Err(invalid_config(
            "specify only one of -metrics-address and -http-endpoint",
        )),
    }
}

/// Validates `-metrics-path`. An invalid path makes upstream panic and exit with status 2. This
/// function returns a usage error, which has the same exit status.
fn check_metrics_path(path: &str, server: &MetricsServer) -> Result<(), EarlyExit> {
    let reason = match server {
        MetricsServer::None => return Ok(()),
        MetricsServer::Shared if path == "/healthz" => "cannot be /healthz",
        _ if !path.starts_with('/') => "must start with a slash",
        _ => return Ok(()),
    };
    Err(EarlyExit::BadUsage(format!("-metrics-path {reason}")))
}
