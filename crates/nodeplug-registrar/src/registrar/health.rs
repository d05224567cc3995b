//! The HTTP handlers for Kubernetes' probes.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_sdk::Status;
use nodeplug_util::disk;
use nodeplug_util::http_probe::{self, Reply};
use nodeplug_util::text::with_causes;
use nodeplug_wire::client::{self, Client};

use crate::driver::{self, Driver};
use crate::registrar::Options;
use crate::registrar::state::SharedState;

const OK: u16 = 200;
const NOT_FOUND: u16 = 404;
const INTERNAL_ERROR: u16 = 500;
const UNAVAILABLE: u16 = 503;

/// Listens on `address`, and serves the probes in a task that runs until the program exits.
pub(crate) async fn start(
    address: &str,
    options: Arc<Options>,
    state: SharedState,
) -> Result<(), String> {
    let listener = http_probe::bind(address)
        .await
        .map_err(|error| format!("cannot listen on -http-endpoint {address}: {error}"))?;
    if let Ok(address) = listener.local_addr() {
        tracing::info!("serving probes at address={address}");
    }

    tokio::spawn(http_probe::serve(listener, move |path| {
        respond(path, options.clone(), state.clone())
    }));
    Ok(())
}

async fn respond(path: String, options: Arc<Options>, state: SharedState) -> Reply {
    match path.as_str() {
        "/healthz" => check_registration_socket(&options, &state).await,
        "/healthz/driver" => check_driver(&options).await,
        "/readyz" => check_readiness(&options, &state).await,
        _ => Reply::text(NOT_FOUND, "try /healthz, /healthz/driver or /readyz"),
    }
}

/// Handles `/healthz`. As in upstream, it checks that the registration socket responds with the
/// driver's name.
///
/// It does not check the kubelet or the driver, because restarting this container would fix
/// neither.
async fn check_registration_socket(options: &Options, state: &SharedState) -> Reply {
    let Some(name) = state.driver_name() else {
        let reason = "there is no registration socket until the driver responds";
        return Reply::text(NOT_FOUND, reason);
    };

    let path = options.registry_dir.join(format!("{name}-reg.sock"));
    match disk::metadata(&path).await {
        Ok(file) if file.file_type().is_socket() => {}
        Ok(_) => return Reply::text(INTERNAL_ERROR, format!("{path:?} is not a socket")),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Reply::text(NOT_FOUND, format!("{path:?}: {error}"));
        }
        Err(error) => return Reply::text(INTERNAL_ERROR, format!("{path:?}: {error}")),
    }

    match get_plugin_name(&path, options.timeout).await {
        Ok(found) if found == name => Reply::text(OK, "ok"),
        Ok(found) => Reply::text(
            INTERNAL_ERROR,
            format!("{path:?} reports the name {found:?}"),
        ),
        Err(error) => Reply::text(INTERNAL_ERROR, with_causes(&error)),
    }
}

/// Returns the plugin name that a registration socket reports.
async fn get_plugin_name(socket: &Path, deadline: Duration) -> Result<String, client::Error> {
    let client = Client::connect(socket).await?.with_deadline(deadline);
    let info = client.get_info_as_probe().await?;
    Ok(info.name)
}

/// Handles `/healthz/driver`. It calls the driver's `Probe`, as the livenessprobe sidecar does.
async fn check_driver(options: &Options) -> Reply {
    match driver::probe(&options.driver_socket, options.timeout).await {
        Ok(()) => Reply::text(OK, "ok"),
        Err(reason) => Reply::text(INTERNAL_ERROR, reason),
    }
}

/// Handles `/readyz`. It checks that the driver responds and that the kubelet has confirmed the
/// registration.
async fn check_readiness(options: &Options, state: &SharedState) -> Reply {
    let status = state.status();

    let mut problems = Vec::new();
    if let Err(reason) = Driver::connect(&options.driver_socket, options.timeout).await {
        problems.push(format!("the driver does not respond: {reason}"));
    }
    match status {
        Some(Status::Registered) => {}
        Some(status) => problems.push(format!(
            "the kubelet has not confirmed the registration: {status}"
        )),
        None => problems.push("the kubelet has not confirmed the registration".into()),
    }

    if problems.is_empty() {
        Reply::text(OK, "ok")
    } else {
        Reply::text(UNAVAILABLE, problems.join("; "))
    }
}
