//! Asks drivers for their volume limit again, as often as their CSIDriver says.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::storage::v1::CSIDriver;
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event};
use nodeplug::csi;
use nodeplug_wire::text::with_causes;
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use super::desired::Shared;

pub(super) async fn refresh(api: &Api, shared: &Arc<Shared>, drivers: &csi::Drivers) -> Infallible {
    let mut timers: HashMap<String, (Duration, AbortOnDropHandle<()>)> = HashMap::new();
    let mut listed = HashSet::new();
    super::watch::follow(
        api,
        shared,
        watcher::Config::default(),
        |event: Event<CSIDriver>| match event {
            Event::Init => listed.clear(),
            Event::InitDone => timers.retain(|name, _| listed.contains(name)),
            Event::Delete(driver) => drop(timers.remove(&driver.name_any())),
            Event::Apply(driver) | Event::InitApply(driver) => {
                let (name, seconds) = (
                    driver.name_any(),
                    driver.spec.node_allocatable_update_period_seconds,
                );
                listed.insert(name.clone());
                let Some(period) =
                    seconds.map(|seconds| Duration::from_secs(seconds.max(1).unsigned_abs()))
                else {
                    return drop(timers.remove(&name));
                };
                if timers
                    .get(&name)
                    .is_none_or(|(running, _)| *running != period)
                {
                    let timer = tokio::spawn(ask_every(
                        period,
                        name.clone(),
                        shared.clone(),
                        drivers.clone(),
                    ));
                    timers.insert(name, (period, AbortOnDropHandle::new(timer)));
                }
            }
        },
    )
    .await
}

async fn ask_every(period: Duration, name: String, shared: Arc<Shared>, drivers: csi::Drivers) {
    let mut failing = false;
    loop {
        tokio::time::sleep(period).await;
        let result = drivers.refresh_limit(&name).await;
        match &result {
            Ok(Some(driver))
                if shared
                    .lock()
                    .published
                    .get(&name)
                    .is_some_and(|entry| entry.max_volumes != driver.max_volumes()) =>
            {
                shared.change(|state| {
                    state
                        .published
                        .get_mut(&name)
                        .into_iter()
                        .for_each(|entry| entry.max_volumes = driver.max_volumes())
                });
            }
            Err(error) if !failing => {
                tracing::warn!(
                    name,
                    error = with_causes(error),
                    "cannot refresh the volume limit"
                )
            }
            _ => {}
        }
        failing = result.is_err();
    }
}
