//! What a command line for node-driver-registrar means here.

mod table;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use table::usage;

use crate::go_flags::{Flags, ParseError};

// The defaults are upstream's.
const DEFAULT_CSI_ADDRESS: &str = "/run/csi/socket";
const DEFAULT_REGISTRY: &str = "/registration";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

/// The `-v` from which Kubernetes' programs log what is only for debugging.
pub(crate) const DEBUG_VERBOSITY: i64 = 4;

#[derive(Debug)]
pub(crate) struct Options {
    /// The driver's socket in this container.
    pub(crate) driver_socket: PathBuf,
    /// The driver's socket as the host sees it.
    pub(crate) endpoint: String,
    /// The kubelet's `plugins_registry` in this container.
    pub(crate) registry: PathBuf,
    /// Where to serve the probes, if anywhere.
    pub(crate) http_address: Option<String>,
    /// The deadline of a probe's call, and of the first call to the driver. It is never zero.
    pub(crate) timeout: Duration,
    pub(crate) log_format: LogFormat,
    /// The value of `-v`.
    pub(crate) verbosity: i64,
    /// What to log at the start about arguments that are accepted, but may not do what was meant.
    pub(crate) notices: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Why the program ends without serving.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Version,
    /// Upstream's probe mode, which always succeeds.
    Probe,
    Help,
    /// The command line cannot be parsed. The exit status is 2.
    BadUsage(String),
    /// The flags parse, but are missing or do not go together. The exit status is 1.
    Invalid(String),
}

impl From<ParseError> for Exit {
    fn from(error: ParseError) -> Self {
        match error {
            ParseError::Help => Self::Help,
            ParseError::BadUsage(message) => Self::BadUsage(message),
        }
    }
}

impl Options {
    /// The checks come in upstream's order, since that decides the exit status.
    pub(crate) fn parse(args: impl IntoIterator<Item = String>) -> Result<Self, Exit> {
        let flags = Flags::parse(args, table::kind_of)?;

        let log_format = log_format(&flags)?;
        check_ignored_log_flags(&flags)?;
        if flags.is_on("version") {
            return Err(Exit::Version);
        }

        let Some(endpoint) = flags.non_empty_text("kubelet-registration-path") else {
            return Err(invalid(
                "-kubelet-registration-path is required: give the driver's socket as the host sees it",
            ));
        };
        if flags.text("mode") == Some("kubelet-registration-probe") {
            return Err(Exit::Probe);
        }

        let http_address = http_address(&flags)?;
        let driver_socket = driver_socket(&flags)?;
        let registry = flags.text("plugin-registration-path");
        let timeout = match flags.duration("timeout") {
            None | Some(Duration::ZERO) => DEFAULT_TIMEOUT,
            Some(timeout) => timeout,
        };

        Ok(Self {
            driver_socket,
            endpoint: endpoint.into(),
            registry: registry.unwrap_or(DEFAULT_REGISTRY).into(),
            http_address,
            timeout,
            log_format,
            verbosity: flags.integer("v").unwrap_or(0),
            notices: notices(&flags, endpoint),
        })
    }
}

fn log_format(flags: &Flags) -> Result<LogFormat, Exit> {
    match flags.text("logging-format") {
        None | Some("text") => Ok(LogFormat::Text),
        Some("json") if flags.non_empty_text("vmodule").is_some() => {
            Err(invalid("-vmodule does not go with -logging-format=json"))
        }
        Some("json") => Ok(LogFormat::Json),
        Some(_) => Err(invalid("-logging-format must be text or json")),
    }
}

/// Refuses what upstream refuses, although these flags have no effect here.
fn check_ignored_log_flags(flags: &Flags) -> Result<(), Exit> {
    for name in table::GATED {
        if flags.is_on(name) {
            return Err(invalid(&format!("-{name} cannot be turned on; remove it")));
        }
    }
    if flags.duration("log-flush-frequency") == Some(Duration::ZERO) {
        return Err(invalid("-log-flush-frequency must be over zero"));
    }
    Ok(())
}

fn http_address(flags: &Flags) -> Result<Option<String>, Exit> {
    let address = flags.non_empty_text("http-endpoint");
    let port = flags.integer("health-port").unwrap_or(0);
    if port <= 0 {
        return Ok(address.map(String::from));
    }
    if address.is_some() {
        return Err(invalid("give only one of -health-port and -http-endpoint"));
    }
    Ok(Some(format!(":{port}")))
}

fn driver_socket(flags: &Flags) -> Result<PathBuf, Exit> {
    let address = flags.text("csi-address").unwrap_or(DEFAULT_CSI_ADDRESS);
    let path = address
        .strip_prefix("unix://")
        .or(address.strip_prefix("unix:"))
        .unwrap_or(address);

    // Upstream takes any gRPC target, such as `localhost:9000` or `dns:///driver`.
    let is_other_target = path.contains(':') && !path.starts_with('/');
    if path.is_empty() || is_other_target {
        return Err(invalid("-csi-address must be the path of a Unix socket"));
    }
    Ok(path.into())
}

fn notices(flags: &Flags, endpoint: &str) -> Vec<String> {
    let mut notices = Vec::new();
    for name in flags.names() {
        if table::is_ignored(name) {
            notices.push(format!("the flag -{name} has no effect here"));
        }
    }
    if let Some(first) = flags.rest.first() {
        notices.push(format!(
            "{first:?} is no flag, so it and all after it are ignored"
        ));
    }
    if !endpoint.starts_with('/') {
        notices.push(
            "the kubelet takes -kubelet-registration-path as an absolute path, with no unix://"
                .into(),
        );
    }
    notices
}

fn invalid(message: &str) -> Exit {
    Exit::Invalid(message.into())
}
