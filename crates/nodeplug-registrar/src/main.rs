//! A drop-in for node-driver-registrar that stays registered.

mod driver;
mod go_flags;
mod health;
mod log;
mod options;
mod supervisor;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use go_flags::Stop;
use nodeplug_wire::http_probe;
use nodeplug_wire::text::printable;
use options::{Exit, Options};

/// Kubernetes mounts this file, and shows its content in the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";

fn main() -> ExitCode {
    let mut args = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let program = args.next().unwrap_or_default();
    let (status, message) = match Options::parse(args) {
        Ok(options) => return serve(options),
        Err(Exit::Probe) => return ExitCode::SUCCESS,
        Err(Exit::Version) => {
            return u8::from(
                writeln!(io::stdout(), "{program} v{}", env!("CARGO_PKG_VERSION")).is_err(),
            )
            .into();
        }
        Err(Exit::Usage(Stop::Help)) => (0, options::usage()),
        Err(Exit::Usage(Stop::Usage(error))) => {
            (2, format!("{}\n\n{}", printable(&error), options::usage()))
        }
        Err(Exit::Invalid(error)) => (1, error),
    };
    log::print(&(message + "\n"));
    ExitCode::from(status)
}

fn serve(options: Options) -> ExitCode {
    // This is the only subscriber, so setting it cannot fail.
    let _ = tracing::subscriber::set_global_default(log::Log {
        json: options.json_logs,
        verbose: options.verbose,
    });
    options
        .notices
        .iter()
        .for_each(|notice| tracing::info!("{notice}"));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let Err(reason) = runtime
        .map_err(|error| error.to_string())
        .and_then(|runtime| runtime.block_on(run(options.into())))
    else {
        return ExitCode::SUCCESS;
    };
    tracing::error!("{reason}");
    // Outside a pod there is no such file, and none is made.
    let _ = OpenOptions::new()
        .write(true)
        .truncate(true)
        .open(TERMINATION_LOG)
        .and_then(|mut file| file.write_all(reason.as_bytes()));
    ExitCode::FAILURE
}

async fn run(options: Arc<Options>) -> Result<(), String> {
    let shutdown = nodeplug_wire::signals::termination()
        .map_err(|error| format!("cannot catch signals: {error}"))?;
    let (standing, standing_for_probes) = tokio::sync::watch::channel(None);
    if let Some(address) = &options.http_address {
        let listener = http_probe::bind(address)
            .await
            .map_err(|error| format!("cannot listen on -http-endpoint {address}: {error}"))?;
        if let Ok(address) = listener.local_addr() {
            tracing::info!("serving probes at address={address}");
        }
        let options = options.clone();
        tokio::spawn(http_probe::serve(listener, move |path| {
            health::answer(path, options.clone(), standing_for_probes.clone())
        }));
    }
    supervisor::run(&options, &standing, &shutdown).await
}
