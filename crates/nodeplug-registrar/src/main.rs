//! A drop-in for node-driver-registrar that stays registered.
//!
//! [`supervisor`] keeps the driver registered and [`health`] answers Kubernetes' probes. They share
//! only a [`SharedState`]. An error here is a sentence for the operator, since nothing acts on it.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod driver;
mod go_flags;
mod health;
mod log;
mod options;
mod state;
mod supervisor;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use nodeplug_wire::signals;
use nodeplug_wire::text::printable;

use options::{Exit, Options};
use state::SharedState;

/// Kubernetes mounts this file, and shows its content in the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";
/// The status with which Go's `flag` package exits on a command line that it cannot parse.
const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let mut args = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let program = args.next().unwrap_or_default();
    let options = match Options::parse(args) {
        Ok(options) => options,
        Err(exit) => return exit_without_serving(exit, &program),
    };

    let log = match log::install(options.log_format, options.verbosity) {
        Ok(log) => log,
        Err(error) => {
            log::print_line(format!("cannot start the log's thread: {error}"));
            return ExitCode::FAILURE;
        }
    };
    for notice in &options.notices {
        tracing::info!("{notice}");
    }

    let status = match run(options) {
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

fn exit_without_serving(exit: Exit, program: &str) -> ExitCode {
    match exit {
        Exit::Probe => ExitCode::SUCCESS,
        Exit::Version => {
            let version = env!("CARGO_PKG_VERSION");
            match writeln!(io::stdout(), "{program} v{version}") {
                Ok(()) => ExitCode::SUCCESS,
                Err(_) => ExitCode::FAILURE,
            }
        }
        Exit::Help => {
            log::print_line(options::usage());
            ExitCode::SUCCESS
        }
        Exit::BadUsage(error) => {
            log::print_line(format!("{}\n\n{}", printable(&error), options::usage()));
            ExitCode::from(BAD_USAGE)
        }
        Exit::Invalid(error) => {
            log::print_line(error);
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<(), String> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?;
    runtime.block_on(serve(Arc::new(options)))
}

async fn serve(options: Arc<Options>) -> Result<(), String> {
    let shutdown =
        signals::termination().map_err(|error| format!("cannot catch signals: {error}"))?;

    let state = SharedState::default();
    if let Some(address) = &options.http_address {
        health::start(address, options.clone(), state.clone()).await?;
    }
    supervisor::run(&options, &state, &shutdown).await
}

#[expect(clippy::disallowed_methods, reason = "the runtime has ended")]
fn write_termination_log(reason: &str) {
    // Outside a pod there is no such file, and none is made.
    let file = OpenOptions::new()
        .write(true)
        .truncate(true)
        .open(TERMINATION_LOG);
    if let Ok(mut file) = file {
        // The reason is in the log too.
        let _ = file.write_all(reason.as_bytes());
    }
}
