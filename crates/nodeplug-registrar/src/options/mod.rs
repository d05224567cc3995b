//! The flags of every v2 release of node-driver-registrar, and what they mean here.

use std::path::PathBuf;
use std::time::Duration;

use crate::go_flags::{self, Kind, Parsed, Stop, Value};

const MEANINGFUL: [(&str, Kind, &str); 10] = [
    (
        "csi-address",
        Kind::Text,
        "The driver's socket in this container (default /run/csi/socket)",
    ),
    (
        "kubelet-registration-path",
        Kind::Text,
        "The driver's socket as the host sees it (required)",
    ),
    (
        "plugin-registration-path",
        Kind::Text,
        "Where the kubelet's plugins_registry is mounted (default /registration)",
    ),
    (
        "http-endpoint",
        Kind::Text,
        "Serve /healthz, /healthz/driver and /readyz here, such as :9809",
    ),
    (
        "health-port",
        Kind::Integer,
        "The older form of -http-endpoint",
    ),
    (
        "timeout",
        Kind::Duration,
        "The deadline of a health check's call (default 1s)",
    ),
    (
        "mode",
        Kind::Text,
        "kubelet-registration-probe exits 0 at once; any other value runs normally",
    ),
    ("logging-format", Kind::Text, "text or json"),
    ("v", Kind::Level, "From 4 on, log more"),
    ("version", Kind::Bool, "Print the version"),
];

const WITHOUT_EFFECT: [(Kind, &[&str]); 7] = [
    (Kind::Switch, &["automaxprocs"]),
    (
        Kind::Bool,
        &[
            "enable-pprof",
            "logtostderr",
            "alsologtostderr",
            "add_dir_header",
            "skip_headers",
            "skip_log_headers",
            "one_output",
            "log-text-split-stream",
            "log-json-split-stream",
        ],
    ),
    (
        Kind::Text,
        &["log_dir", "log_file", "log_backtrace_at", "stderrthreshold"],
    ),
    (
        Kind::Duration,
        &["connection-timeout", "log-flush-frequency"],
    ),
    (Kind::Integer, &["log_file_max_size"]),
    (Kind::Levels, &["vmodule"]),
    (
        Kind::Quantity,
        &["log-text-info-buffer-size", "log-json-info-buffer-size"],
    ),
];

/// Upstream refuses these unless they are off, since they need a feature gate that it has no flag for.
const GATED: [&str; 4] = [
    "log-text-split-stream",
    "log-json-split-stream",
    "log-text-info-buffer-size",
    "log-json-info-buffer-size",
];

#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) driver_socket: PathBuf,
    pub(crate) endpoint: String,
    pub(crate) registry: PathBuf,
    pub(crate) http_address: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) json_logs: bool,
    pub(crate) verbose: bool,
    pub(crate) notices: Vec<String>,
}

/// The program ends without serving.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Version,
    Probe,
    /// Exit status 0 for help, else 2.
    Usage(Stop),
    /// Exit status 1.
    Invalid(String),
}

fn kind_of(name: &str) -> Option<Kind> {
    let meaningful = MEANINGFUL
        .iter()
        .find(|flag| flag.0 == name)
        .map(|flag| flag.1);
    meaningful.or_else(|| {
        WITHOUT_EFFECT
            .iter()
            .find(|(_, names)| names.contains(&name))
            .map(|(kind, _)| *kind)
    })
}

pub(crate) fn usage() -> String {
    let lines = MEANINGFUL
        .map(|(name, _, help)| format!("  -{name}\n        {help}\n"))
        .concat();
    format!(
        "Registers a CSI driver with the kubelet.\n\n{lines}\nThe other flags of node-driver-registrar are accepted and have no effect."
    )
}

impl Options {
    /// The checks come in upstream's order, since that decides the exit status.
    pub(crate) fn parse(args: impl IntoIterator<Item = String>) -> Result<Self, Exit> {
        let Parsed { flags, rest } = go_flags::parse(args, kind_of).map_err(Exit::Usage)?;
        let text = |name| {
            if let Some(Value::Text(text)) = flags.get(name) {
                Some(text.as_str())
            } else {
                None
            }
        };
        let integer = |name| {
            if let Some(Value::Integer(number)) = flags.get(name) {
                *number
            } else {
                0
            }
        };
        let is_on = |name: &str| flags.get(name) == Some(&Value::Bool(true));
        let invalid = |message: &str| Err(Exit::Invalid(message.into()));

        let json_logs = match text("logging-format").unwrap_or("text") {
            "text" => false,
            "json" if text("vmodule").is_none_or(str::is_empty) => true,
            "json" => return invalid("-vmodule does not go with -logging-format=json"),
            _ => return invalid("-logging-format must be text or json"),
        };
        if let Some(name) = GATED.into_iter().find(|name| is_on(name)) {
            return invalid(&format!("-{name} cannot be turned on; remove it"));
        }
        if flags.get("log-flush-frequency") == Some(&Value::Duration(Duration::ZERO)) {
            return invalid("-log-flush-frequency must be over zero");
        }
        if is_on("version") {
            return Err(Exit::Version);
        }
        let Some(endpoint) = text("kubelet-registration-path").filter(|path| !path.is_empty())
        else {
            return invalid(
                "-kubelet-registration-path is required: give the driver's socket as the host sees it",
            );
        };
        if text("mode") == Some("kubelet-registration-probe") {
            return Err(Exit::Probe);
        }
        let http_address = match (
            integer("health-port"),
            text("http-endpoint").filter(|address| !address.is_empty()),
        ) {
            (1.., Some(_)) => return invalid("give only one of -health-port and -http-endpoint"),
            (port @ 1.., None) => Some(format!(":{port}")),
            (_, address) => address.map(Into::into),
        };
        let address = text("csi-address").unwrap_or("/run/csi/socket");
        let driver_socket = address
            .strip_prefix("unix://")
            .or(address.strip_prefix("unix:"))
            .unwrap_or(address);
        if driver_socket.is_empty()
            || driver_socket.contains(':') && !driver_socket.starts_with('/')
        {
            return invalid("-csi-address must be the path of a Unix socket");
        }

        let idle = flags
            .keys()
            .filter(|name| MEANINGFUL.iter().all(|flag| flag.0 != *name));
        let mut notices: Vec<_> = idle
            .map(|name| format!("the flag -{name} has no effect here"))
            .collect();
        notices.extend(
            rest.first()
                .map(|first| format!("{first:?} is no flag, so it and all after it are ignored")),
        );
        notices.extend((!endpoint.starts_with('/')).then(|| {
            "the kubelet takes -kubelet-registration-path as an absolute path, with no unix://"
                .into()
        }));
        Ok(Self {
            driver_socket: driver_socket.into(),
            endpoint: endpoint.into(),
            registry: text("plugin-registration-path")
                .unwrap_or("/registration")
                .into(),
            http_address,
            timeout: if let Some(Value::Duration(timeout)) = flags.get("timeout")
                && !timeout.is_zero()
            {
                *timeout
            } else {
                Duration::from_secs(1)
            },
            json_logs,
            verbose: integer("v") >= 4,
            notices,
        })
    }
}
