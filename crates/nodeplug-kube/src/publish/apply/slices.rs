//! Deletes this node's ResourceSlices of DRA drivers that have left, so that no more pods are scheduled onto them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use nodeplug::{Change, PluginStatus, Registry, State, dra};
use nodeplug_wire::names::check_driver_name;
use tokio::time::{Instant, sleep, sleep_until};

use super::api::{Api, Fault};
use super::desired::Shared;

/// Long enough for a driver's pod to be replaced, as with the kubelet.
const DELAY: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Drivers {
    instances: HashMap<String, BTreeSet<u64>>,
    due: BTreeMap<String, Instant>,
}

impl Drivers {
    fn apply(&mut self, change: &Change) {
        match change {
            Change::Updated(plugin) => self.update(plugin, is_live(plugin)),
            Change::Removed(plugin) => self.update(plugin, false),
            Change::Snapshot(snapshot) => {
                self.due.extend(
                    self.instances
                        .drain()
                        .map(|(name, _)| (name, Instant::now() + DELAY)),
                );
                snapshot
                    .plugins()
                    .iter()
                    .for_each(|plugin| self.update(plugin, is_live(plugin)));
            }
            _ => {}
        }
    }

    fn update(&mut self, plugin: &PluginStatus, present: bool) {
        let Some(name) = plugin.name().filter(|name| {
            plugin.kind() == Some(dra::PLUGIN_TYPE) && check_driver_name(name).is_ok()
        }) else {
            return;
        };
        if present {
            self.instances
                .entry(name.into())
                .or_default()
                .insert(plugin.generation());
            self.due.remove(name);
        } else if let Some(instances) = self.instances.get_mut(name)
            && instances.remove(&plugin.generation())
            && instances.is_empty()
        {
            self.instances.remove(name);
            self.due.insert(name.into(), Instant::now() + DELAY);
        }
    }
}

/// As with the kubelet, a driver that was killed is gone too.
fn is_live(plugin: &PluginStatus) -> bool {
    matches!(plugin.state(), State::Pending | State::Registered)
}

pub(super) async fn wipe(
    api: &Api,
    shared: &Shared,
    registry: &Registry,
    orphan_grace: Duration,
) -> Infallible {
    let (mut drivers, mut changes) = (Drivers::default(), registry.subscribe());
    let mut at_start = Some(Box::pin(async {
        shared.until_ready().await;
        registry.synced().await;
        sleep(orphan_grace.max(DELAY)).await;
        drivers_with_slices(api).await
    }));
    let mut warned = false;
    loop {
        let next = drivers
            .due
            .iter()
            .min_by_key(|(_, at)| **at)
            .map(|(name, at)| (name.clone(), *at));
        tokio::select! {
            biased;
            change = changes.next() => drivers.apply(&change),
            Some(names) = async { Some(at_start.as_mut()?.await) } => {
                at_start = None;
                for orphan in names.into_iter().filter(|name| !drivers.instances.contains_key(name)) {
                    drivers.due.entry(orphan).or_insert_with(Instant::now);
                }
            }
            Some(name) = async { let (name, at) = next?; sleep_until(at).await; Some(name) } => {
                drivers.due.remove(&name);
                let result = if *shared.ready.borrow() { api.delete_slices(&name).await } else { Err(Fault::Conflict) };
                match &result {
                    Err(Fault::Rejected(reason)) if !std::mem::replace(&mut warned, true) => tracing::warn!(name, "cannot delete ResourceSlices: {reason}"),
                    _ => {}
                }
                drivers.due.extend(result.is_err().then(|| (name, Instant::now() + RETRY)));
            }
        }
    }
}

/// Finds drivers that left while the host was down.
async fn drivers_with_slices(api: &Api) -> Vec<String> {
    loop {
        match api.list_slices().await {
            Ok(list) => {
                let slices = list["items"].as_array().into_iter().flatten();
                return slices
                    .filter_map(|slice| slice["spec"]["driver"].as_str())
                    .filter(|name| check_driver_name(name).is_ok())
                    .map(Into::into)
                    .collect();
            }
            Err(Fault::Rejected(_)) => return Vec::new(),
            Err(_) => sleep(RETRY).await,
        }
    }
}
