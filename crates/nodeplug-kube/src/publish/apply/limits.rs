//! Asks CSI drivers for their volume limit again, as often as their CSIDriver says.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::storage::v1::CSIDriver;
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event};
use nodeplug::csi;
use nodeplug_wire::text::with_causes;
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use super::input::{Input, Inputs};

/// The task that asks one driver. Dropping this stops it.
struct Timer {
    period: Duration,
    _task: AbortOnDropHandle<()>,
}

/// Keeps a timer running for each CSIDriver that has a period.
pub(super) async fn refresh(api: &Api, inputs: &Inputs, drivers: &csi::Drivers) -> Infallible {
    let mut watch = api.watch::<CSIDriver>(watcher::Config::default());
    let mut timers = HashMap::new();
    // What the list at the start of a watch has found. All others have gone between watches.
    let mut listed = HashSet::new();
    loop {
        match watch.next().await {
            Event::Init => listed.clear(),
            Event::InitApply(object) => {
                listed.insert(object.name_any());
                update_timer(&mut timers, &object, inputs, drivers);
            }
            Event::InitDone => timers.retain(|name, _| listed.contains(name)),
            Event::Apply(object) => update_timer(&mut timers, &object, inputs, drivers),
            Event::Delete(object) => {
                timers.remove(&object.name_any());
            }
        }
    }
}

fn update_timer(
    timers: &mut HashMap<String, Timer>,
    object: &CSIDriver,
    inputs: &Inputs,
    drivers: &csi::Drivers,
) {
    let name = object.name_any();
    let Some(seconds) = object.spec.node_allocatable_update_period_seconds else {
        timers.remove(&name);
        return;
    };
    let period = Duration::from_secs(seconds.max(1).unsigned_abs());
    // A new timer would start its period afresh.
    if timers
        .get(&name)
        .is_some_and(|timer| timer.period == period)
    {
        return;
    }
    let task = tokio::spawn(ask_every(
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

async fn ask_every(period: Duration, name: String, inputs: Inputs, drivers: csi::Drivers) {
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
