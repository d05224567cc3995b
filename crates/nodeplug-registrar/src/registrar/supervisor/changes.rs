//! Decides whether a driver that has restarted has to be registered afresh.
//!
//! The kubelet calls `NodeGetInfo` when it registers a driver, so the cluster learns of a different
//! answer only through a new registration.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nodeplug_sdk::Status;
use nodeplug_sdk::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::budget::Budget;
use nodeplug_wire::text::printable;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::driver::Driver;
use crate::registrar::Options;
use crate::registrar::state::SharedState;

/// Keeps a driver that hangs up after every call from being called in a tight loop.
const RECONNECT_DELAY: Duration = Duration::from_millis(20);
/// Keeps such a driver from filling the log.
const RETURNS_LOGGED: Budget = Budget::new(10, Duration::from_secs(10));

/// Follows the driver through its restarts, and returns it once it has to be registered afresh.
pub(super) async fn next_change(
    mut driver: Driver,
    options: &Options,
    state: &SharedState,
) -> Driver {
    let name = driver.name.clone();
    // The driver's first answer stands for the one that the kubelet got.
    let mut registered_info = None;
    let mut returns_logged = RETURNS_LOGGED;
    loop {
        let info = tokio::select! {
            info = driver.node_info() => Some(info),
            () = driver.stopped() => None,
        };
        if let Some(info) = info {
            let registered_info = registered_info.get_or_insert_with(|| info.clone());
            match compare(registered_info, &info) {
                Difference::None => {}
                Difference::TopologyValue(change) => warn!(
                    "the driver's topology has changed: {change}. The kubelet would refuse that, \
                     so the old registration stays. Correct the Node's label, then restart this pod"
                ),
                // The instance that has the socket registers the driver afresh.
                Difference::Other if state.status() == Some(Status::StandingBy) => {
                    *registered_info = info;
                }
                Difference::Other => {
                    info!("the driver's node ID, topology keys or volume limit have changed");
                    return driver;
                }
            }
            driver.stopped().await;
        }

        sleep(RECONNECT_DELAY).await;
        driver = Driver::wait_for(&options.driver_socket, options.timeout).await;
        if returns_logged.try_spend(Instant::now()) {
            info!("the driver is back");
        }

        // A refusal may have been for the driver's absence, so its back-off and its time limit
        // start anew.
        let was_refused = matches!(state.status(), Some(Status::Refused(_)));
        if driver.name != name || was_refused {
            return driver;
        }
    }
}

/// How one answer to `NodeGetInfo` differs from another.
enum Difference {
    None,
    /// A topology key has another value, whatever else has changed. The text says which.
    TopologyValue(String),
    /// The node ID, the volume limit or the set of topology keys has changed.
    Other,
}

fn compare(old: &NodeGetInfoResponse, new: &NodeGetInfoResponse) -> Difference {
    let old_topology = topology(old);
    let new_topology = topology(new);
    for (key, old_value) in &old_topology {
        if let Some(new_value) = new_topology.get(key)
            && new_value != old_value
        {
            let change = format!("{key} was {old_value} and is {new_value}");
            return Difference::TopologyValue(printable(&change));
        }
    }

    if old.node_id == new.node_id
        && old.max_volumes_per_node == new.max_volumes_per_node
        && old_topology == new_topology
    {
        Difference::None
    } else {
        Difference::Other
    }
}

/// A topology that is left out means the same as an empty one.
fn topology(info: &NodeGetInfoResponse) -> BTreeMap<String, String> {
    match &info.accessible_topology {
        Some(topology) => topology.segments.clone(),
        None => BTreeMap::new(),
    }
}
