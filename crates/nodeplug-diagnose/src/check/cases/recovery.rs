//! The cases in which a plugin loses its registration, and has to register again.

use std::fs;
use std::time::Duration;

use super::disturbance::CaseEnd;
use crate::check::harness::{Harness, OPTIONAL_WAIT};
use crate::check::kubelet::{Mechanism, Plugin};
use crate::check::report::{Definition, Observation, Verdict};
use crate::error::Step;

/// Many plugins that call `Register` look at their socket only every few seconds.
const SOCKET_POLL_WAIT: Duration = Duration::from_secs(10);

pub(super) const KUBELET_RESTART: Definition = Definition {
    name: "kubelet-restart",
    why: "A kubelet that restarts knows no plugin, and deletes the sockets of device plugins.",
};

pub(super) async fn kubelet_restart(
    harness: &mut Harness,
    plugin: Plugin,
) -> Result<CaseEnd, Step> {
    // The stream ends with the kubelet that opened it.
    drop(plugin);
    harness.kubelet.restart()?;
    let result = harness.register(harness.timeout).await;

    // Its container would be restarted, which is a way to come back too.
    if harness.instances.have_all_exited() {
        let observation = Observation::warn("it exits, and relies on being restarted");
        return Ok(CaseEnd::unregistered(observation));
    }
    Ok(CaseEnd::of_registration(result, Verdict::Fail))
}

pub(super) const DROPPED_STREAM: Definition = Definition {
    name: "dropped-stream",
    why: "The kubelet never opens a stream again by itself, and the devices stay offline.",
};

pub(super) async fn dropped_stream(
    harness: &mut Harness,
    mut plugin: Plugin,
) -> Result<CaseEnd, Step> {
    plugin.close_stream();

    match plugin.mechanism {
        Mechanism::KubeletSocket => {
            let result = harness.register(harness.timeout.min(OPTIONAL_WAIT)).await;
            Ok(CaseEnd::of_registration(result, Verdict::Warn))
        }
        // Its socket keeps it registered, so it only has to serve whoever calls next.
        Mechanism::Watcher => {
            let observation = match plugin.open_stream(harness.timeout).await {
                Ok(_) => Observation::pass("serves a new stream"),
                Err(failure) => Observation::warn(failure),
            };
            Ok(CaseEnd::registered(observation, plugin))
        }
    }
}

pub(super) const DELETED_SOCKET: Definition = Definition {
    name: "deleted-socket",
    why: "Without its socket the plugin is deregistered, until something restarts it.",
};

pub(super) async fn deleted_socket(harness: &mut Harness, plugin: Plugin) -> Result<CaseEnd, Step> {
    // The plugin may have removed it already.
    let _ = fs::remove_file(&plugin.socket);

    let wait = match plugin.mechanism {
        Mechanism::Watcher => OPTIONAL_WAIT,
        Mechanism::KubeletSocket => SOCKET_POLL_WAIT,
    };
    let result = harness.register(harness.timeout.min(wait)).await;

    // The stream has stayed open until here, so that its end is not what the plugin reacts to.
    drop(plugin);
    Ok(CaseEnd::of_registration(result, Verdict::Warn))
}

pub(super) const KILL: Definition = Definition {
    name: "kill-9",
    why: "After a crash or a reboot, the old socket is still there.",
};

pub(super) async fn kill(harness: &mut Harness, _plugin: Plugin) -> Result<CaseEnd, Step> {
    harness.instances.kill_all().await;
    harness.start_plugin()?;
    let result = harness.register(harness.timeout).await;
    Ok(CaseEnd::of_registration(result, Verdict::Fail))
}
