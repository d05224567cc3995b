//! The cases in which an instance of the plugin is asked to stop.

use std::time::Duration;

use nodeplug_wire::is_listening;
use tokio::time::sleep;

use super::disturbance::CaseEnd;
use crate::check::harness::{Harness, NotRegistered, OPTIONAL_WAIT};
use crate::check::kubelet::{Mechanism, Plugin};
use crate::check::process::EXIT_DEADLINE;
use crate::check::report::{Definition, Observation};
use crate::error::Step;

/// Some plugins name their socket by the second in which they start. No real update is so quick
/// that two instances get the same name.
const TIME_BETWEEN_STARTS: Duration = Duration::from_secs(1);

pub(super) const OVERLAP: Definition = Definition {
    name: "overlap",
    why: "With maxSurge, the old pod stops after the new one has started.",
};

pub(super) async fn overlap(harness: &mut Harness, old: Plugin) -> Result<CaseEnd, Step> {
    let optional_wait = harness.timeout.min(OPTIONAL_WAIT);

    sleep(TIME_BETWEEN_STARTS).await;
    harness.start_plugin()?;
    let beside_old = harness.register(optional_wait).await;
    if let Some(status) = harness.instances.exit_status_of_newest() {
        let seen = format!("a second instance exits ({status}) while the first runs");
        return Ok(CaseEnd::unregistered(Observation::warn(seen)));
    }

    // When a stream ends, the kubelet takes its resource offline by name, whoever has registered
    // since.
    let old_stream_ends_last = old.mechanism == Mechanism::KubeletSocket && old.has_live_stream();
    harness.instances.remove_oldest().await;
    drop(old);

    let after_old = match beside_old {
        // A new instance may rightly wait for the old one to leave.
        Err(_) => harness.register(harness.timeout).await,
        Ok(_) if old_stream_ends_last => {
            let cause = "the end of the old stream takes the devices offline, and the new \
                         instance does not register again";
            register_again(harness, optional_wait, cause).await
        }
        Ok(new) if is_listening(&new.socket) && is_listening(new.endpoint()) => Ok(new),
        Ok(_) => {
            let cause = "the old instance took the new one's socket with it";
            register_again(harness, optional_wait, cause).await
        }
    };

    Ok(match after_old {
        Ok(new) => CaseEnd::registered(Observation::pass("the new instance stays registered"), new),
        Err(seen) => CaseEnd::unregistered(Observation::warn(seen)),
    })
}

/// Waits for an instance that has lost its registration. If it stays away, the error is `cause`.
async fn register_again(
    harness: &mut Harness,
    wait: Duration,
    cause: &str,
) -> Result<Plugin, NotRegistered> {
    let result = harness.register(wait).await;
    result.map_err(|_| NotRegistered(cause.into()))
}

pub(super) const SIGTERM: Definition = Definition {
    name: "sigterm",
    why: "A socket that stays keeps a dead plugin registered.",
};

pub(super) async fn sigterm(harness: &mut Harness, plugin: Plugin) -> Result<CaseEnd, Step> {
    let has_exited = harness.instances.terminate_all().await;

    let observation = if !has_exited {
        Observation::warn(format!("it still runs after {EXIT_DEADLINE:?}"))
    } else if plugin.socket.exists() {
        Observation::warn("it leaves its socket behind")
    } else {
        Observation::pass("removes its socket")
    };
    Ok(CaseEnd::unregistered(observation))
}
