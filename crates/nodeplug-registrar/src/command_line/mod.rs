//! The command-line handling that both sidecars share.
//!
//! *Upstream* means the Kubernetes sidecars that this program replaces: node-driver-registrar and
//! livenessprobe.

mod table;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use table::{Flag, FlagTable};

use crate::go_flags::{Flags, ParseError};

/// The same default as upstream.
const DEFAULT_CSI_ADDRESS: &str = "/run/csi/socket";

/// The `-v` level at which Kubernetes components start to log debug messages.
pub(crate) const DEBUG_VERBOSITY: i64 = 4;

#[derive(Debug, Clone)]
pub(crate) struct Logging {
    pub(crate) format: LogFormat,
    /// The value of `-v`.
    pub(crate) verbosity: i64,
    /// Messages to log at startup, about arguments that are accepted but may not have the intended
    /// effect.
    pub(crate) notices: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// The reason why the program exits without serving.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum EarlyExit {
    Version,
    /// Upstream's probe mode, which always succeeds.
    Probe,
    Help,
    /// The command line cannot be parsed. The exit status is 2.
    BadUsage(String),
    /// A required flag is missing, or flags conflict. The exit status is 1.
    InvalidConfig(String),
}

impl From<ParseError> for EarlyExit {
    fn from(error: ParseError) -> Self {
        match error {
            ParseError::Help => Self::Help,
            ParseError::BadUsage(message) => Self::BadUsage(message),
        }
    }
}

/// Parses the flags in `table`, and validates the logging flags. Upstream also validates the
/// logging flags before any others.
pub(crate) fn parse(
    args: impl IntoIterator<Item = String>,
    table: &FlagTable,
) -> Result<(Flags, Logging), EarlyExit> {
    let flags = Flags::parse(args, |name| table.flag_kind(name))?;
    let format = log_format(&flags)?;
    check_ignored_log_flags(&flags)?;

    let logging = Logging {
        format,
        verbosity: flags.integer("v").unwrap_or(0),
        notices: startup_notices(&flags, table),
    };
    Ok((flags, logging))
}

fn log_format(flags: &Flags) -> Result<LogFormat, EarlyExit> {
    match flags.text("logging-format") {
        None | Some("text") => Ok(LogFormat::Text),
        Some("json") if flags.non_empty_text("vmodule").is_some() => Err(invalid_config(
            "-vmodule cannot be used with -logging-format=json",
        )),
        Some("json") => Ok(LogFormat::Json),
        Some(_) => Err(invalid_config("-logging-format must be text or json")),
    }
}

/// Rejects the logging flag values that upstream rejects, even though these flags have no effect
/// here.
fn check_ignored_log_flags(flags: &Flags) -> Result<(), EarlyExit> {
    for name in table::FEATURE_GATED_FLAGS {
        if flags.is_true(name) {
            return Err(invalid_config(&format!(
                "-{name} cannot be turned on; remove it"
            )));
        }
    }
    if flags.duration("log-flush-frequency") == Some(Duration::ZERO) {
        return Err(invalid_config(
            "-log-flush-frequency must be greater than zero",
        ));
    }
    Ok(())
}

/// Returns the path of the driver's socket in this container, from `-csi-address`.
pub(crate) fn driver_socket(flags: &Flags) -> Result<PathBuf, EarlyExit> {
    let address = flags.text("csi-address").unwrap_or(DEFAULT_CSI_ADDRESS);
    let path = address
        .strip_prefix("unix://")
        .or(address.strip_prefix("unix:"))
        .unwrap_or(address);

    // Upstream accepts any gRPC target, such as `localhost:9000` or `dns:///driver`. We only
    // support Unix sockets.
    let is_non_unix_target = path.contains(':') && !path.starts_with('/');
    if path.is_empty() || is_non_unix_target {
        return Err(invalid_config(
            "-csi-address must be the path of a Unix socket",
        ));
    }
    Ok(path.into())
}

/// Returns the value of a timeout flag. Zero is replaced with `default`, because no call could
/// succeed with a zero timeout.
pub(crate) fn timeout_or_default(flags: &Flags, name: &str, default: Duration) -> Duration {
    match flags.duration(name) {
        None | Some(Duration::ZERO) => default,
        Some(timeout) => timeout,
    }
}

fn startup_notices(flags: &Flags, table: &FlagTable) -> Vec<String> {
    let mut notices = Vec::new();
    for name in flags.names() {
        if table.is_ignored(name) {
            notices.push(format!("the flag -{name} has no effect here"));
        }
    }
    if let Some(first) = flags.rest.first() {
        notices.push(format!(
            "{first:?} is not a flag, so it and all later arguments are ignored"
        ));
    }
    notices
}

pub(crate) fn invalid_config(message: &str) -> EarlyExit {
    EarlyExit::InvalidConfig(message.into())
}
