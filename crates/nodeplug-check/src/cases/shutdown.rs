//! The `sigterm` case, which checks that the plugin shuts down cleanly.

use super::disruption::{Observations, Stop};
use crate::harness::Harness;
use crate::kubelet::Mechanism;
use crate::observation::{Definition, Observation};
use crate::process::EXIT_DEADLINE;

pub(super) const SIGTERM: Definition = Definition {
    name: "sigterm",
    why: "A leftover socket keeps a dead plugin registered.",
};

pub(super) async fn sigterm(harness: &mut Harness) -> Result<Observations, Stop> {
    let has_exited = harness.instances.terminate_all().await;
    if has_exited {
        harness.check_all_ended().await?;
    }

    let mut observations = Observations::new();
    for (identity, plugin) in std::mem::take(&mut harness.registered) {
        let observation = if !has_exited {
            Observation::warn(format!(
                "the plugin is still running {EXIT_DEADLINE:?} after SIGTERM"
            ))
        } else if plugin.mechanism == Mechanism::Endpoint {
            // A leftover endpoint is harmless. Only the registrar's socket would keep the driver
            // registered.
            Observation::pass("exits")
        } else if plugin.socket.exists() {
            Observation::warn("the plugin leaves its socket behind")
        } else {
            Observation::pass("removes its socket")
        };
        observations.insert(identity, observation);
    }
    Ok(observations)
}
