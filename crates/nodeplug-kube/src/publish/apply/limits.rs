//! Periodically asks CSI drivers for their volume limit, at the interval that each CSIDriver sets
//! in `nodeAllocatableUpdatePeriodSeconds`.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use nodeplug::csi;
use nodeplug_util::text::with_causes;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use super::input::{Input, Inputs};
use crate::api::requests::CSIDRIVERS;
use crate::api::watch::{Event, Selection};

/// The task that polls one driver. Dropping the timer aborts the task.
struct Timer {
    period: Duration,
    _task: AbortOnDropHandle<()>,
}

/// Keeps a timer running for each CSIDriver that sets an update period.
pub(super) async fn refresh(api: &Api, inputs: &Inputs, drivers: &csi::Drivers) -> Infallible {
    let mut watch = api.watch(Selection::all(CSIDRIVERS));
    let mut timers = HashMap::new();
    // The names in the current list. Any other CSIDriver was deleted between two watch requests.
    let mut listed = HashSet::new();
    loop {
        match watch.next().await {
            Event::ListStarted => listed.clear(),
            Event::Listed(object) => {
                listed.insert(name_of(&object));
                update_timer(&mut timers, &object, inputs, drivers);
            }
            Event::ListEnded => timers.retain(|name, _| listed.contains(name)),
            Event::Changed(object) => update_timer(&mut timers, &object, inputs, drivers),
            Event::Deleted(object) => {
                timers.remove(&name_of(&object));
            }
        }
    }
}

fn name_of(object: &Value) -> String {
    object["metadata"]["name"]
        .as_str()
        .unwrap_or_default()
        .into()
}

fn update_timer(
    timers: &mut HashMap<String, Timer>,
    object: &Value,
    inputs: &Inputs,
    drivers: &csi::Drivers,
) {
    let name = name_of(object);
    let Some(seconds) = object["spec"]["nodeAllocatableUpdatePeriodSeconds"].as_i64() else {
        timers.remove(&name);
        return;
    };
    let period = Duration::from_secs(seconds.max(1).unsigned_abs());
    // Keep an unchanged timer, because replacing it would restart its period.
    if timers
        .get(&name)
        .is_some_and(|timer| timer.period == period)
    {
        return;
    }
    let task = tokio::spawn(refresh_periodically(
        period,
        name.clone(),
        inputs.clone(),
        drivers.clone(),
    ));
    timers.insert(
        name,
        Timer {
            period,
            _task: AbortOnDropHandle::new(task),
        },
    );
}

async fn refresh_periodically(
    period: Duration,
    name: String,
    inputs: Inputs,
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
