//! The two sidecars of a CSI driver's node pod, in one binary. It runs as the [`liveness`] sidecar
//! when it is started under the name `livenessprobe`, and as the [`registrar`] otherwise.
//!
//! Errors in this crate are plain strings for the operator, because no code needs to inspect them.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod command_line;
mod driver;
mod go_flags;
mod liveness;
mod log;
mod registrar;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use nodeplug_util::signals;
use nodeplug_util::text::printable;
use tokio_util::sync::CancellationToken;

use command_line::{EarlyExit, FlagTable, Logging};

/// Kubernetes mounts this file, and shows its content in the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";
/// The status with which Go's `flag` package exits on a command line that it cannot parse.
const BAD_USAGE_STATUS: u8 = 2;

fn main() -> ExitCode {
    let mut args = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let program = args.next().unwrap_or_default();
    if Path::new(&program).ends_with("livenessprobe") {
        return match liveness::Options::parse(args) {
            Ok(options) => run(&options.logging.clone(), |shutdown| {
                liveness::serve(options, shutdown)
            }),
            Err(exit) => exit_without_serving(exit, &program, &liveness::TABLE),
        };
    }
    match registrar::Options::parse(args) {
        Ok(options) => run(&options.logging.clone(), |shutdown| {
            registrar::serve(options, shutdown)
        }),
        Err(exit) => exit_without_serving(exit, &program, &registrar::TABLE),
    }
}

/// Sets up logging, runs `serve` until a signal or an error, and returns the exit status.
fn run<F>(logging: &Logging, serve: impl FnOnce(CancellationToken) -> F) -> ExitCode
where
    F: Future<Output = Result<(), String>>,
{
    let log = match log::install(logging.format, logging.verbosity) {
        Ok(log) => log,
        Err(error) => {
            log::print_line(format!("cannot start the logging thread: {error}"));
            return ExitCode::FAILURE;
        }
    };
    for notice in &logging.notices {
        tracing::info!("{notice}");
    }

    let status = match block_on(serve) {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            tracing::error!("{reason}");
            write_termination_log(&reason);
            ExitCode::FAILURE
        }
    };
    log.flush();
    status
}

fn exit_without_serving(exit: EarlyExit, program: &str, table: &FlagTable) -> ExitCode {
    match exit {
        EarlyExit::Probe => ExitCode::SUCCESS,
        EarlyExit::Version => {
            let version = env!("CARGO_PKG_VERSION");
            match writeln!(io::stdout(), "{program} v{version}") {
                Ok(()) => ExitCode::SUCCESS,
                Err(_) => ExitCode::FAILURE,
            }
        }
        EarlyExit::Help => {
            log::print_line(table.usage());
            ExitCode::SUCCESS
        }
        EarlyExit::BadUsage(error) => {
            log::print_line(format!("{}\n\n{}", printable(&error), table.usage()));
            ExitCode::from(BAD_USAGE_STATUS)
        }
        EarlyExit::InvalidConfig(error) => {
            log::print_line(error);
            ExitCode::FAILURE
        }
    }
}

fn block_on<F>(serve: impl FnOnce(CancellationToken) -> F) -> Result<(), String>
where
    F: Future<Output = Result<(), String>>,
{
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?;
    runtime.block_on(async {
        let shutdown = signals::termination_token()
            .map_err(|error| format!("cannot catch signals: {error}"))?;
        serve(shutdown).await
    })
}

#[expect(clippy::disallowed_methods, reason = "the runtime has ended")]
fn write_termination_log(reason: &str) {
    // Outside a pod the file does not exist. Do not create it.
    let file = OpenOptions::new()
        .write(true)
        .truncate(true)
        .open(TERMINATION_LOG);
    if let Ok(mut file) = file {
        // Ignore a failed write, because the reason has also been logged.
        let _ = file.write_all(reason.as_bytes());
    }
}
