//! The `sigterm` case, which checks that the plugin shuts down cleanly.

use super::disruption::{Abort, Observations};
use crate::harness::Harness;
use crate::kubelet::Mechanism;
use crate::observation::{CaseDefinition, Observation};
use crate::process::EXIT_DEADLINE;

pub(super) const SIGTERM: CaseDefinition = CaseDefinition {
    name: "sigterm",
    why: "A leftover socket keeps a dead plugin registered.",
};

pub(super) async fn check_sigterm(harness: &mut Harness) -> Result<Observations, Abort> {
    let has_exited = harness.instances.terminate_all().await;
    if has_exited {
        harness.ensure_servers_exited().await?;
    }

    let mut observations = Observations::new();
    for (identity, plugin) in std::mem::take(&mut harness.registered) {
        let observation = if !has_exited {
            Observation::warn(format!(
                "the plugin is still running {EXIT_DEADLINE:?} after SIGTERM"
            ))
        } else if plugin.mechanism == Mechanism::CsiEndpoint {
            // A leftover endpoint socket is harmless. Only a leftover registration socket, which
            // belongs to the registrar, would keep the driver registered.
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
