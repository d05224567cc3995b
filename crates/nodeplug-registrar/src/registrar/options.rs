//! Interprets node-driver-registrar's command line.

use std::path::PathBuf;
use std::time::Duration;

use crate::command_line::{self, EarlyExit, Flag, FlagTable, Logging, invalid_config};
use crate::go_flags::{Flags, Kind};

// These defaults are the same as node-driver-registrar's.
const DEFAULT_REGISTRY_DIR: &str = "/registration";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

/// The registrar's flags and their help text.
pub(crate) const TABLE: FlagTable = FlagTable {
    summary: "Registers a CSI driver with the kubelet.",
    upstream_name: "node-driver-registrar",
    supported: &[
        Flag {
            name: "kubelet-registration-path",
            kind: Kind::Text,
            help: "The driver's socket as the host sees it (required)",
        },
        Flag {
            name: "plugin-registration-path",
            kind: Kind::Text,
            help: "Where the kubelet's plugins_registry is mounted (default /registration)",
        },
        Flag {
            name: "http-endpoint",
            kind: Kind::Text,
            help: "Serve /healthz, /healthz/driver and /readyz on this address, such as :9809",
        },
        Flag {
            name: "health-port",
            kind: Kind::Integer,
            help: "Serve the same routes on this port; the older form of -http-endpoint",
        },
        Flag {
            name: "timeout",
            kind: Kind::Duration,
            help: "The timeout of each call made by a health check (default 1s)",
        },
        Flag {
            name: "mode",
            kind: Kind::Text,
            help: "If kubelet-registration-probe, exit 0 immediately; other values are ignored",
        },
        Flag {
            name: "version",
            kind: Kind::Bool,
            help: "Print the version",
        },
    ],
    ignored: &[("enable-pprof", Kind::Bool)],
};

#[derive(Debug)]
pub(crate) struct Options {
    /// The driver's socket in this container.
    pub(crate) driver_socket: PathBuf,
    /// The driver's socket as the host sees it.
    pub(crate) endpoint: String,
    /// The kubelet's `plugins_registry` in this container.
    pub(crate) registry_dir: PathBuf,
    /// The address at which to serve the health endpoints. With `None`, they are not served.
    pub(crate) http_address: Option<String>,
    /// The deadline for a health check's call, and for the first call to the driver. It is never
    /// zero.
    pub(crate) timeout: Duration,
    pub(crate) logging: Logging,
}

impl Options {
    /// Parses the command line. The checks run in the same order as in node-driver-registrar,
    /// because the order determines the exit status.
    pub(crate) fn parse(args: impl IntoIterator<Item = String>) -> Result<Self, EarlyExit> {
        let (flags, mut logging) = command_line::parse(args, &TABLE)?;
        if flags.is_true("version") {
            return Err(EarlyExit::Version);
        }

        let Some(endpoint) = flags.non_empty_text("kubelet-registration-path") else {
            return Err(invalid_config(
                "-kubelet-registration-path is required: set it to the driver's socket path as \
                 the host sees it",
            ));
        };
        if flags.text("mode") == Some("kubelet-registration-probe") {
            return Err(EarlyExit::Probe);
        }

        if !endpoint.starts_with('/') {
            let notice = "the kubelet requires -kubelet-registration-path to be an absolute \
                          path, with no unix://";
            logging.notices.push(notice.into());
        }

        let registry = flags.text("plugin-registration-path");
        Ok(Self {
            http_address: parse_http_address(&flags)?,
            driver_socket: command_line::driver_socket(&flags)?,
            endpoint: endpoint.into(),
            registry_dir: registry.unwrap_or(DEFAULT_REGISTRY_DIR).into(),
            timeout: command_line::timeout_or_default(&flags, "timeout", DEFAULT_TIMEOUT),
            logging,
        })
    }
}

fn parse_http_address(flags: &Flags) -> Result<Option<String>, EarlyExit> {
    let address = flags.non_empty_text("http-endpoint");
    let port = flags.integer("health-port").unwrap_or(0);
    if port <= 0 {
        return Ok(address.map(String::from));
    }
    if address.is_some() {
        return Err(invalid_config(
            "specify only one of -health-port and -http-endpoint",
        ));
    }
    Ok(Some(format!(":{port}")))
}
