//! Periodically asks CSI drivers for their volume limit, at the interval that each CSIDriver sets
//! in `nodeAllocatableUpdatePeriodSeconds`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use nodeplug::csi;
use nodeplug_util::text::with_causes;
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use super::input::{Input, InputSender};
use crate::api::paths::CSIDRIVERS;
use crate::api::{Cache, Selection};
use crate::objects::CsiDriver;

/// Keeps a timer running for each CSIDriver that sets an update period.
pub(super) async fn run_refresh_timers(
    api: &Api,
    inputs: &InputSender,
    drivers: &csi::Drivers,
) -> Infallible {
    let mut watch = api.watch::<CsiDriver>(Selection::all(CSIDRIVERS));
    let mut periods = Cache::default();
    // The task that polls each driver. Removing a timer aborts its task.
    let mut timers = HashMap::new();
    loop {
        // The cache reports only periods that have changed, so other timers are not restarted.
        for name in periods.apply(watch.next().await.map(name_and_period)) {
            let Some(&Some(period)) = periods.get(&name) else {
                timers.remove(&name);
                continue;
            };
            let timer = refresh_periodically(period, name.clone(), inputs.clone(), drivers.clone());
            timers.insert(name, AbortOnDropHandle::new(tokio::spawn(timer)));
        }
    }
}

/// Returns a driver's name and its update period.
fn name_and_period(driver: CsiDriver) -> (String, Option<Duration>) {
    let seconds = driver.spec.node_allocatable_update_period_seconds;
    let period = seconds.map(|seconds| Duration::from_secs(seconds.max(1)));
    (driver.metadata.name, period)
}

async fn refresh_periodically(
    period: Duration,
    name: String,
    inputs: InputSender,
    drivers: csi::Drivers,
) {
    let mut was_failing = false;
    loop {
        tokio::time::sleep(period).await;
        let result = drivers.refresh_limit(&name).await;
        match &result {
            Ok(Some(driver)) => {
                let limit = driver.max_volumes();
                inputs
                    .send(Input::VolumeLimit {
                        name: name.clone(),
                        limit,
                    })
                    .await;
            }
            // The driver does not run on this node.
            Ok(None) => {}
            Err(_) if was_failing => {}
            Err(error) => {
                let error = with_causes(error);
                tracing::warn!(name, error, "cannot refresh the volume limit");
            }
        }
        was_failing = result.is_err();
    }
}
