//! Keeps one driver registered across its restarts.
//!
//! The SDK manages the registration socket. This module decides when a registration ends: at
//! shutdown, when the driver restarts with different information or after a refusal ([`changes`]),
//! or when the kubelet keeps refusing the driver ([`statuses`]). A new registration starts only in
//! the second case.

mod changes;
mod statuses;

use nodeplug_sdk::{Registration, StatusStream};
use nodeplug_util::text::{printable, with_causes};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::driver::Driver;
use crate::registrar::Options;
use crate::registrar::state::SharedState;

/// Why a registration has ended.
enum EndReason {
    Shutdown,
    DriverChanged(Driver),
    PersistentRefusal { reason: String },
}

/// Runs until `shutdown` is cancelled. An error ends the program with status 1.
pub(crate) async fn run(
    options: &Options,
    state: &SharedState,
    shutdown: &CancellationToken,
) -> Result<(), String> {
    let first_driver = Driver::connect_with_retry(&options.driver_socket, options.timeout);
    let Some(mut driver) = shutdown.run_until_cancelled(first_driver).await else {
        return Ok(());
    };

    loop {
        let name = printable(&driver.name);
        if name.is_empty() {
            return Err("the driver's GetPluginInfo returned an empty name".into());
        }

        info!("registering {name} in {}", options.registry_dir.display());
        match serve_registration(driver, options, state, shutdown).await? {
            EndReason::Shutdown => return Ok(()),
            EndReason::DriverChanged(changed) => driver = changed,
            EndReason::PersistentRefusal { reason } => {
                let minutes = statuses::MAX_REFUSAL_DURATION.as_secs() / 60;
                return Err(format!(
                    "the kubelet has refused {name} for {minutes} minutes: {reason}"
                ));
            }
        }
    }
}

/// Serves a registration socket for `driver` until the registration ends, and then removes the
/// socket.
async fn serve_registration(
    driver: Driver,
    options: &Options,
    state: &SharedState,
    shutdown: &CancellationToken,
) -> Result<EndReason, String> {
    let name = driver.name.clone();
    let registration = Registration::csi(&name, &options.endpoint);
    let status_stream = registration.status();
    let first_call = registration.called();

    // `Registration::run` takes a future with no output, so the reason is passed out through a
    // variable.
    let mut end = EndReason::Shutdown;
    let until_end = async {
        end = tokio::select! {
            () = shutdown.cancelled() => EndReason::Shutdown,
            changed = changes::wait_until_reregistration_needed(driver, options, state) => EndReason::DriverChanged(changed),
            reason = wait_for_refusal_of_running_driver(status_stream, &name, options, state) => {
                EndReason::PersistentRefusal { reason }
            }
            never = statuses::warn_if_never_called(first_call, options, state) => match never {},
        };
    };

    match registration.run(&options.registry_dir, until_end).await {
        Ok(()) => Ok(end),
        Err(error) => Err(describe_with_hint(&error)),
    }
}

/// Waits until the kubelet has kept refusing a running driver, and returns the reason. Refusals do
/// not count while the driver is down.
async fn wait_for_refusal_of_running_driver(
    mut status_stream: StatusStream,
    name: &str,
    options: &Options,
    state: &SharedState,
) -> String {
    let mut ongoing_refusal = None;
    loop {
        let persistent_refusal = statuses::watch_until_persistent_refusal(
            &mut status_stream,
            ongoing_refusal,
            name,
            options,
            state,
        );
        let reason = persistent_refusal.await;
        // A driver that is down explains the refusals, so keep waiting and do not exit. The
        // `changes` module starts a new registration once the driver responds again.
        match Driver::connect(&options.driver_socket, options.timeout).await {
            Ok(_) => return reason,
            Err(_) => ongoing_refusal = Some(reason),
        }
    }
}

/// Formats the SDK's error, with a hint about what the operator should check.
fn describe_with_hint(error: &nodeplug_sdk::Error) -> String {
    let reason = with_causes(error);
    match error.kind() {
        nodeplug_sdk::ErrorKind::Invalid => format!("the driver's name is invalid: {reason}"),
        _ => format!("{reason}; check -plugin-registration-path"),
    }
}
