//! The publisher's I/O: it brings news to the [`plan`](super::plan), and does what that decides.
//!
//! `task` owns the plan. `watch`, `limits`, `devices` and the CSI handler each send it one kind of
//! [`Input`]. `api` and `lease` make its requests. `slices` runs beside it, for DRA drivers.
//! The only timing that is decided here is when `limits` asks a driver again.

mod api;
mod devices;
mod input;
mod lease;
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
pub(super) use input::{Input, Inputs};
use task::Task;

/// All that publishing needs.
#[derive(Debug)]
pub(super) struct Parts {
    pub(super) api: Api,
    pub(super) settings: Settings,
    pub(super) health: Health,
    pub(super) inputs: Inputs,
    pub(super) receiver: mpsc::Receiver<Input>,
    pub(super) drivers: csi::Drivers,
    pub(super) devices: Option<device::Manager>,
}

/// Publishes until a kubelet turns out to run the node.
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

    let follow_cluster = async {
        // An API server that is still starting refuses everybody, which a watch would take for a
        // lack of rights. Waiting also keeps the watches away from a kubelet's node.
        health.ready().await;
        tokio::select! {
            never = watch::report_changes(&api, &inputs) => never,
            never = limits::refresh(&api, &inputs, &drivers) => never,
        }
    };
    tokio::select! {
        error = task.run(receiver) => error,
        never = follow_cluster => match never {},
        never = devices::report_counts(devices, &inputs) => match never {},
        never = slices::clean_up(&api, &health, &registry, orphan_grace) => match never {},
    }
}
