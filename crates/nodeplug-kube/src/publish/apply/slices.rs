//! The task that drives the [`SliceCleanup`] state machine. The task reports the state of DRA
//! drivers to the state machine, and lists and deletes ResourceSlices when the state machine asks
//! it to.

use std::convert::Infallible;
use std::time::Duration;

use nodeplug::{Change, PluginStatus, Registry, State, dra};
use nodeplug_wire::names::check_driver_name;

use super::api::Api;
use crate::publish::health::Health;
use crate::publish::plan::{ApiError, SliceCleanup, SliceRequest};
use nodeplug_util::clock::{now, sleep_until};

pub(super) async fn run_cleanup(
    api: &Api,
    health: &Health,
    registry: &Registry,
    orphan_grace: Duration,
) -> Infallible {
    let mut cleanup = SliceCleanup::new(orphan_grace);
    let mut changes = registry.subscribe();
    let mut publisher_ready = false;
    let mut host_synced = false;

    loop {
        tokio::select! {
            // Handle changes first, so that a driver that has registered again keeps its slices.
            biased;
            change = changes.next() => report_change(&mut cleanup, &change),
            () = health.ready(), if !publisher_ready => {
                publisher_ready = true;
                cleanup.handle_publisher_ready();
            }
            () = registry.synced(), if publisher_ready && !host_synced => {
                host_synced = true;
                cleanup.handle_host_synced(now());
            }
            () = sleep_until(cleanup.next_deadline()) => {
                if let Some(request) = cleanup.poll_request(now()) {
                    send(api, request, &mut cleanup).await;
                }
            }
        }
    }
}

async fn send(api: &Api, request: SliceRequest, cleanup: &mut SliceCleanup) {
    match request {
        SliceRequest::List => {
            let result = list_drivers_with_slices(api).await;
            cleanup.handle_list_result(result, now());
        }
        SliceRequest::Delete { driver } => {
            let result = api.delete_slices(&driver).await;
            if let Some(warning) = cleanup.handle_delete_result(driver.clone(), result, now()) {
                tracing::warn!(name = driver, "{warning}");
            }
        }
    }
}

async fn list_drivers_with_slices(api: &Api) -> Result<Vec<String>, ApiError> {
    let slices = api.list_slices().await?;
    let mut drivers = Vec::from_iter(slices.into_iter().map(|slice| slice.spec.driver));
    drivers.retain(|name| check_driver_name(name).is_ok());
    Ok(drivers)
}

fn report_change(cleanup: &mut SliceCleanup, change: &Change) {
    match change {
        Change::Updated(plugin) => report_instance(cleanup, plugin, Some(plugin.state())),
        Change::Removed(plugin) => report_instance(cleanup, plugin, None),
        Change::Snapshot(snapshot) => {
            cleanup.handle_missed_changes(now());
            for plugin in snapshot.plugins() {
                report_instance(cleanup, plugin, Some(plugin.state()));
            }
        }
        _ => {}
    }
}

fn report_instance(cleanup: &mut SliceCleanup, plugin: &PluginStatus, state: Option<State>) {
    let Some(name) = plugin.name() else {
        return;
    };
    // The driver's name ends up in the field selector of a DELETE request, so skip an invalid name.
    if plugin.kind() == Some(dra::PLUGIN_TYPE) && check_driver_name(name).is_ok() {
        cleanup.handle_instance_state(name, plugin.generation(), state, now());
    }
}
