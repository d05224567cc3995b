//! Deletes this node's ResourceSlices of DRA drivers that have left, when [`SliceCleanup`] says so.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use nodeplug::{Change, PluginStatus, Registry, State, dra};
use nodeplug_wire::names::check_driver_name;
use tokio::time::sleep;

use super::api::Api;
use super::clock::{now, sleep_until};
use crate::publish::health::Health;
use crate::publish::plan::{ApiError, SliceCleanup};

pub(super) async fn clean_up(
    api: &Api,
    health: &Health,
    registry: &Registry,
    orphan_grace: Duration,
) -> Infallible {
    let mut cleanup = SliceCleanup::default();
    let mut changes = registry.subscribe();
    let mut warned = false;

    // A driver may have left while the host was down, and then no change tells of it.
    let listing = async {
        health.ready().await;
        registry.synced().await;
        sleep(orphan_grace.max(SliceCleanup::DELAY)).await;
        drivers_with_slices(api).await
    };
    let mut listing = pin!(listing.fuse());

    loop {
        tokio::select! {
            // Changes go first, so that a driver which has come back keeps its slices.
            biased;
            change = changes.next() => handle_change(&mut cleanup, &change),
            drivers = &mut listing => {
                for driver in drivers {
                    cleanup.handle_listed(driver, now());
                }
            }
            () = sleep_until(cleanup.next_deadline()) => {
                if let Some(driver) = cleanup.pop_due(now())
                    && !delete_slices(api, health, &driver, &mut warned).await
                {
                    cleanup.handle_failure(driver, now());
                }
            }
        }
    }
}

/// Says whether they are gone.
async fn delete_slices(api: &Api, health: &Health, driver: &str, warned: &mut bool) -> bool {
    // Until the first pass has succeeded, the node may turn out to be a kubelet's.
    if !health.is_ready() {
        return false;
    }
    let result = api.delete_slices(driver).await;
    if let Err(ApiError::Rejected(reason)) = &result
        && !*warned
    {
        *warned = true;
        tracing::warn!(name = driver, "cannot delete ResourceSlices: {reason}");
    }
    result.is_ok()
}

fn handle_change(cleanup: &mut SliceCleanup, change: &Change) {
    match change {
        Change::Updated(plugin) => handle_status(cleanup, plugin),
        Change::Removed(plugin) => {
            if let Some(driver) = dra_driver_name(plugin) {
                cleanup.handle_gone(driver, plugin.generation(), now());
            }
        }
        Change::Snapshot(snapshot) => {
            cleanup.handle_reset(now());
            for plugin in snapshot.plugins() {
                handle_status(cleanup, plugin);
            }
        }
        _ => {}
    }
}

fn handle_status(cleanup: &mut SliceCleanup, plugin: &PluginStatus) {
    let Some(driver) = dra_driver_name(plugin) else {
        return;
    };
    match plugin.state() {
        State::Pending | State::Registered => cleanup.handle_live(driver, plugin.generation()),
        // As with the kubelet, a driver that was killed is gone too.
        _ => cleanup.handle_gone(driver, plugin.generation(), now()),
    }
}

/// `None` for another type of plugin, and for a name that must not go into a field selector.
fn dra_driver_name(plugin: &PluginStatus) -> Option<&str> {
    let name = plugin.name()?;
    if plugin.kind() != Some(dra::PLUGIN_TYPE) || check_driver_name(name).is_err() {
        return None;
    }
    Some(name)
}

async fn drivers_with_slices(api: &Api) -> Vec<String> {
    let slices = loop {
        match api.list_slices().await {
            Ok(slices) => break slices,
            // An identity that may not list them could not delete them either.
            Err(ApiError::Rejected(_)) => return Vec::new(),
            Err(_) => sleep(SliceCleanup::RETRY).await,
        }
    };
    let mut drivers = Vec::new();
    for slice in &slices {
        if let Some(name) = slice["spec"]["driver"].as_str()
            && check_driver_name(name).is_ok()
        {
            drivers.push(name.to_owned());
        }
    }
    drivers
}
