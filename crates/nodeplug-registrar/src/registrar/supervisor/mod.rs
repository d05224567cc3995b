//! Keeps one driver registered across its restarts.
//!
//! The SDK manages the registration socket. This module decides when a registration ends: at
//! shutdown, when the driver restarts with different information ([`changes`]), or when the kubelet
//! keeps refusing it ([`statuses`]). A new registration starts only in the second case.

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
enum End {
    Shutdown,
    DriverChanged(Driver),
    PersistentRefusal { reason: String },
}

/// Runs until `shutdown`. An error ends the program with status 1.
pub(crate) async fn run(
    options: &Options,
    state: &SharedState,
    shutdown: &CancellationToken,
) -> Result<(), String> {
    let first_driver = Driver::wait_for(&options.driver_socket, options.timeout);
    let Some(mut driver) = shutdown.run_until_cancelled(first_driver).await else {
        return Ok(());
    };

    loop {
        let name = printable(&driver.name);
        if name.is_empty() {
            return Err("the driver's GetPluginInfo returned an empty name".into());
        }

        info!("registering {name} in {}", options.registry.display());
        match register(driver, options, state, shutdown).await? {
            End::Shutdown => return Ok(()),
            End::DriverChanged(changed) => driver = changed,
            End::PersistentRefusal { reason } => {
                let minutes = statuses::REFUSAL_LIMIT.as_secs() / 60;
                return Err(format!(
                    "the kubelet has refused {name} for {minutes} minutes: {reason}"
                ));
            }
        }
    }
}

/// Serves a registration socket for `driver` until the registration ends, and then removes the
/// socket.
async fn register(
    driver: Driver,
    options: &Options,
    state: &SharedState,
    shutdown: &CancellationToken,
) -> Result<End, String> {
    let name = driver.name.clone();
    let registration = Registration::csi(&name, &options.endpoint);
    let status_stream = registration.status();
    let called = registration.called();

    // `Registration::run` takes a future with no output, so the reason is passed out through a
    // variable.
    let mut end = End::Shutdown;
    let until_end = async {
        end = tokio::select! {
            () = shutdown.cancelled() => End::Shutdown,
            changed = changes::next_change(driver, options, state) => End::DriverChanged(changed),
            reason = wait_for_refusal_of_running_driver(status_stream, &name, options, state) => {
                End::PersistentRefusal { reason }
            }
            never = statuses::warn_if_never_called(called, options, state) => match never {},
        };
    };

    match registration.run(&options.registry, until_end).await {
        Ok(()) => Ok(end),
        Err(error) => Err(explain(&error)),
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
    let mut refusal = None;
    loop {
        let following = statuses::watch_until_persistent_refusal(
            &mut status_stream,
            refusal,
            name,
            options,
            state,
        );
        let reason = following.await;
        // If the driver is down, wait for it indefinitely. It is registered again when it is back.
        match Driver::connect(&options.driver_socket, options.timeout).await {
            Ok(_) => return reason,
            Err(_) => refusal = Some(reason),
        }
    }
}

/// Formats the SDK's error, with a hint about what the operator should check.
fn explain(error: &nodeplug_sdk::Error) -> String {
    let reason = with_causes(error);
    match error.kind() {
        nodeplug_sdk::ErrorKind::Invalid => format!("the driver's name is invalid: {reason}"),
        _ => format!("{reason}; check -plugin-registration-path"),
    }
}
