//! Device counts in the Node's status.

use std::collections::BTreeMap;
use std::convert::Infallible;

use nodeplug::device::Manager;
use serde_json::{Map, Value, json};

use super::desired::Shared;

/// Capacity and allocatable, by resource.
pub(super) type Counts = BTreeMap<String, [usize; 2]>;

pub(super) async fn follow(manager: Option<Manager>, shared: &Shared) -> Infallible {
    let Some(manager) = manager else {
        return std::future::pending().await;
    };
    let mut watch = manager.watch();
    loop {
        watch.changed().await;
        let counts: Counts = manager
            .resources()
            .iter()
            .map(|resource| {
                (
                    resource.name().into(),
                    [resource.capacity(), resource.allocatable()],
                )
            })
            .collect();
        if shared.lock().resources != counts {
            shared.change(|state| state.resources = counts);
        }
    }
}

/// The part of a merge patch for `status`, or `None` if nothing differs.
pub(super) fn status_change(node: &Value, counts: &Counts) -> Option<Value> {
    let [capacity, allocatable] = [("capacity", 0), ("allocatable", 1)].map(|(field, index)| {
        let wanted = counts
            .iter()
            .map(|(name, counts)| (name.clone(), Value::from(quantity(counts[index]))));
        wanted
            .filter(|(name, count)| node["status"][field][name] != *count)
            .collect::<Map<_, _>>()
    });
    (capacity.len() + allocatable.len() > 0)
        .then(|| json!({"capacity": capacity, "allocatable": allocatable}))
}

/// As the API server writes it back, so that equal counts compare equal.
fn quantity(count: usize) -> String {
    match count {
        1.. if count.is_multiple_of(1_000_000) => format!("{}M", count / 1_000_000),
        1.. if count.is_multiple_of(1000) => format!("{}k", count / 1000),
        _ => count.to_string(),
    }
}
