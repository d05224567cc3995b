//! The publisher's I/O. It feeds inputs to the [`plan`](super::plan), which is the publisher's
//! state machine, and performs the plan's actions.
//!
//! `task` owns the plan. `watch`, `limits`, `devices` and the CSI handler send it [`Input`]s, and
//! `api` sends the plan's requests. `slices` runs alongside `task` and deletes the ResourceSlices
//! of DRA drivers. The only timing decision in this module is when `limits` polls a driver.

mod api;
mod devices;
mod input;
mod limits;
mod slices;
mod task;
mod watch;

use nodeplug::{Registry, csi, device};
use tokio::sync::mpsc;

use super::error::Error;
use super::health::Health;
use super::plan::Settings;
pub(super) use api::Api;
pub(super) use input::{Input, InputSender};
use task::Task;

/// The components that the publisher runs with.
#[derive(Debug)]
pub(super) struct Parts {
    pub(super) api: Api,
    pub(super) settings: Settings,
    pub(super) health: Health,
    pub(super) inputs: InputSender,
    pub(super) receiver: mpsc::Receiver<Input>,
    pub(super) drivers: csi::Drivers,
    pub(super) devices: Option<device::Manager>,
}

/// Runs the publisher. Returns only if it detects that a kubelet is running the node.
pub(super) async fn run(parts: Parts, registry: Registry) -> Error {
    let Parts {
        api,
        settings,
        health,
        inputs,
        receiver,
        drivers,
        devices,
    } = parts;
    let orphan_grace = settings.orphan_grace;
    let task = Task::new(settings, api.clone(), registry.clone(), health.clone());

    let watch_cluster = async {
        // Start the watches only after the plan has brought the Node and the CSINode up to date
        // once. An API server that is still starting rejects all requests, which a watch would
        // mistake for missing permissions. Waiting also avoids watching a node that turns out to
        // belong to a kubelet.
        health.ready().await;
        tokio::select! {
            never = watch::report_changes(&api, &inputs) => never,
            never = limits::run_refresh_timers(&api, &inputs, &drivers) => never,
        }
    };
    tokio::select! {
        error = task.run(receiver) => error,
        never = watch_cluster => match never {},
        never = devices::report_counts(devices, &inputs) => match never {},
        never = slices::run_cleanup(&api, &health, &registry, orphan_grace) => match never {},
    }
}
