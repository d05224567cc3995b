//! The case in which the plugin is asked to stop.

use super::disruption::{Observations, Stop};
use crate::check::harness::Harness;
use crate::check::kubelet::Mechanism;
use crate::check::observation::{Definition, Observation};
use crate::check::process::EXIT_DEADLINE;

pub(super) const SIGTERM: Definition = Definition {
    name: "sigterm",
    why: "A socket that stays keeps a dead plugin registered.",
};

pub(super) async fn sigterm(harness: &mut Harness) -> Result<Observations, Stop> {
    let has_exited = harness.instances.terminate_all().await;
    if has_exited {
        harness.check_all_ended().await?;
    }

    let mut observations = Observations::new();
    for (identity, plugin) in std::mem::take(&mut harness.registered) {
        let observation = if !has_exited {
            Observation::warn(format!("it still runs after {EXIT_DEADLINE:?}"))
        } else if plugin.mechanism == Mechanism::Endpoint {
            // Only its registrar's socket would keep it registered.
            Observation::pass("exits")
        } else if plugin.socket.exists() {
            Observation::warn("it leaves its socket behind")
        } else {
            Observation::pass("removes its socket")
        };
        observations.insert(identity, observation);
    }
    Ok(observations)
}
