//! What the command lines of both sidecars have in common.

mod table;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use table::{Flag, Table};

use crate::go_flags::{Flags, ParseError};

/// The default is upstream's.
const DEFAULT_CSI_ADDRESS: &str = "/run/csi/socket";

/// The `-v` from which Kubernetes' programs log what is only for debugging.
pub(crate) const DEBUG_VERBOSITY: i64 = 4;

#[derive(Debug, Clone)]
pub(crate) struct Logging {
    pub(crate) format: LogFormat,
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

/// Parses the flags of `table`, and checks those for the log. Upstream checks them first too.
pub(crate) fn parse(
    args: impl IntoIterator<Item = String>,
    table: &Table,
) -> Result<(Flags, Logging), Exit> {
    let flags = Flags::parse(args, |name| table.kind_of(name))?;
    let format = log_format(&flags)?;
    check_ignored_log_flags(&flags)?;

    let logging = Logging {
        format,
        verbosity: flags.integer("v").unwrap_or(0),
        notices: notices(&flags, table),
    };
    Ok((flags, logging))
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

/// The driver's socket in this container.
pub(crate) fn driver_socket(flags: &Flags) -> Result<PathBuf, Exit> {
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

/// The value of a flag for a deadline. With zero, no call could succeed.
pub(crate) fn timeout(flags: &Flags, name: &str, default: Duration) -> Duration {
    match flags.duration(name) {
        None | Some(Duration::ZERO) => default,
        Some(timeout) => timeout,
    }
}

fn notices(flags: &Flags, table: &Table) -> Vec<String> {
    let mut notices = Vec::new();
    for name in flags.names() {
        if table.is_ignored(name) {
            notices.push(format!("the flag -{name} has no effect here"));
        }
    }
    if let Some(first) = flags.rest.first() {
        notices.push(format!(
            "{first:?} is no flag, so it and all after it are ignored"
        ));
    }
    notices
}

pub(crate) fn invalid(message: &str) -> Exit {
    Exit::Invalid(message.into())
}
