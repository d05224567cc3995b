//! Decides whether a restarted driver must be registered again.
//!
//! The kubelet calls `NodeGetInfo` when it registers a driver, so a changed response only reaches
//! the cluster through a new registration.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nodeplug_sdk::Status;
use nodeplug_sdk::proto::csi::NodeGetInfoResponse;
use nodeplug_util::text::printable;
use nodeplug_util::token_bucket::TokenBucket;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::driver::Driver;
use crate::registrar::Options;
use crate::registrar::state::SharedState;

/// Prevents a tight loop with a driver that closes the connection after every call.
const RECONNECT_DELAY: Duration = Duration::from_millis(20);
/// Limits how often reconnections are logged, so that a driver that keeps closing the connection
/// cannot fill the log.
const RECONNECT_LOG_BUDGET: TokenBucket = TokenBucket::new(10, Duration::from_secs(10));

/// Tracks the driver across restarts, and returns it when it must be registered again.
pub(super) async fn wait_until_reregistration_needed(
    mut driver: Driver,
    options: &Options,
    state: &SharedState,
) -> Driver {
    let name = driver.name.clone();
    // The registrar cannot see the kubelet's `NodeGetInfo` call. Assume that it returned the same
    // response as our own first call.
    let mut registered_info = None;
    let mut reconnect_log_budget = RECONNECT_LOG_BUDGET;
    loop {
        let info = tokio::select! {
            info = driver.node_info_with_retry() => Some(info),
            () = driver.stopped() => None,
        };
        if let Some(info) = info {
            let registered_info = registered_info.get_or_insert_with(|| info.clone());
            match compare(registered_info, &info) {
                Difference::None => {}
                Difference::TopologyValue(change) => warn!(
                    "the driver's topology has changed: {change}. The kubelet would refuse the \
                     new value, so the old registration stays. Correct the Node's label, then \
                     restart this pod"
                ),
                // This registrar is on standby. The registrar that owns the registration socket
                // will register the driver again.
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
        driver = Driver::connect_with_retry(&options.driver_socket, options.timeout).await;
        if reconnect_log_budget.try_spend(Instant::now()) {
            info!("the driver is back");
        }

        // The kubelet may have refused the driver only because the driver was down. Register again,
        // which resets the back-off and restarts the time limit on refusals.
        let was_refused = matches!(state.status(), Some(Status::Refused(_)));
        if driver.name != name || was_refused {
            return driver;
        }
    }
}

/// How two `NodeGetInfo` responses differ.
enum Difference {
    None,
    /// The value of a topology key has changed, possibly along with other fields. The text
    /// describes the change.
    TopologyValue(String),
    /// The node ID, the volume limit or the set of topology keys has changed.
    Other,
}

fn compare(old: &NodeGetInfoResponse, new: &NodeGetInfoResponse) -> Difference {
    let old_topology = topology_segments(old);
    let new_topology = topology_segments(new);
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

/// Returns the topology segments. A missing topology is the same as an empty one.
fn topology_segments(info: &NodeGetInfoResponse) -> BTreeMap<String, String> {
    match &info.accessible_topology {
        Some(topology) => topology.segments.clone(),
        None => BTreeMap::new(),
    }
}
