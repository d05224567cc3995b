//! Keeps one driver registered through its restarts.
//!
//! The SDK looks after the registration socket. This module decides when a registration ends: at
//! shutdown, when the driver comes back changed ([`changes`]), or when the kubelet goes on refusing
//! it ([`statuses`]). Only after a change does another one start.

mod changes;
mod statuses;

use nodeplug_sdk::{Registration, StatusStream};
use nodeplug_wire::text::{printable, with_causes};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::driver::Driver;
use crate::registrar::Options;
use crate::registrar::state::SharedState;

/// Why a registration has ended.
enum End {
    Shutdown,
    DriverChanged(Driver),
    LastingRefusal { reason: String },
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
            return Err("the driver's GetPluginInfo gave an empty name".into());
        }

        info!("registering {name} in {}", options.registry.display());
        match register(driver, options, state, shutdown).await? {
            End::Shutdown => return Ok(()),
            End::DriverChanged(changed) => driver = changed,
            End::LastingRefusal { reason } => {
                let minutes = statuses::REFUSAL_LIMIT.as_secs() / 60;
                return Err(format!(
                    "the kubelet has refused {name} for {minutes} minutes: {reason}"
                ));
            }
        }
    }
}

/// Serves a registration socket for `driver` until there is a reason to end, then removes it.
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

    // `Registration::run` takes a future with no output, so the reason leaves through a variable.
    let mut end = End::Shutdown;
    let until_end = async {
        end = tokio::select! {
            () = shutdown.cancelled() => End::Shutdown,
            changed = changes::next_change(driver, options, state) => End::DriverChanged(changed),
            reason = refusal_of_live_driver(status_stream, &name, options, state) => {
                End::LastingRefusal { reason }
            }
            never = statuses::warn_if_never_called(called, options, state) => match never {},
        };
    };

    match registration.run(&options.registry, until_end).await {
        Ok(()) => Ok(end),
        Err(error) => Err(explain(&error)),
    }
}

/// Returns the reason of a lasting refusal, unless the driver's absence accounts for it.
async fn refusal_of_live_driver(
    mut status_stream: StatusStream,
    name: &str,
    options: &Options,
    state: &SharedState,
) -> String {
    let mut refusal = None;
    loop {
        let following = statuses::follow_until_lasting_refusal(
            &mut status_stream,
            refusal,
            name,
            options,
            state,
        );
        let reason = following.await;
        // A driver that is away is waited for without end, and registered afresh when it is back.
        match Driver::connect(&options.driver_socket, options.timeout).await {
            Ok(_) => return reason,
            Err(_) => refusal = Some(reason),
        }
    }
}

/// Adds to the SDK's error what the operator has to look at.
fn explain(error: &nodeplug_sdk::Error) -> String {
    let reason = with_causes(error);
    match error {
        nodeplug_sdk::Error::SocketName(_) => format!("the driver's name will not do: {reason}"),
        _ => format!("{reason}; check -plugin-registration-path"),
    }
}
