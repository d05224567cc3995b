//! The cases in which a plugin loses its registration, and has to register again.

use std::fs;
use std::time::Duration;

use super::disruption::{Observations, Stop, for_each, of_registration};
use crate::check::harness::{Harness, OPTIONAL_WAIT};
use crate::check::kubelet::{Identity, Mechanism};
use crate::check::observation::{Definition, Observation};
use crate::check::report::Verdict;

/// Many plugins that call `Register` look at their socket only every few seconds.
const SOCKET_POLL_WAIT: Duration = Duration::from_secs(10);

pub(super) const KUBELET_RESTART: Definition = Definition {
    name: "kubelet-restart",
    why: "A kubelet that restarts knows no plugin, and deletes the sockets of device plugins.",
};

pub(super) async fn kubelet_restart(harness: &mut Harness) -> Result<Observations, Stop> {
    // The streams end with the kubelet that opened them.
    harness.registered.clear();
    harness.kubelet.restart()?;
    harness.wait_for_all(harness.timeout).await;

    // Its container would be restarted, which is a way to come back too.
    if harness.instances.have_all_exited() {
        harness.registered.clear();
        let seen = "it exits, and relies on being restarted";
        return Ok(for_each(harness, |_| Observation::warn(seen)));
    }

    let mut observations = of_registration(harness, Verdict::Fail);
    for (identity, plugin) in &harness.registered {
        // Newer kubelets follow it at their start too.
        if plugin.mechanism == Mechanism::Watcher && plugin.socket.is_symlink() {
            let seen = "its socket is a symlink, which is followed only when it is made";
            observations.insert(
                identity.clone(),
                Observation::warn(seen).on_kubelets("up to 1.24"),
            );
        }
    }
    Ok(observations)
}

pub(super) const DROPPED_STREAM: Definition = Definition {
    name: "dropped-stream",
    why: "The kubelet never opens a stream again by itself, and the devices stay offline.",
};

pub(super) async fn dropped_stream(harness: &mut Harness) -> Result<Observations, Stop> {
    let registered = &mut harness.registered;
    registered.retain(|plugin, _| plugin.mechanism != Mechanism::KubeletSocket);
    harness
        .wait_for_all(harness.timeout.min(OPTIONAL_WAIT))
        .await;
    let mut observations = of_registration(harness, Verdict::Warn);

    // Its socket keeps such a plugin registered, so it only has to serve whoever calls next.
    for (identity, plugin) in &mut harness.registered {
        if plugin.mechanism == Mechanism::Watcher && plugin.is_device_plugin() {
            plugin.close_stream();
            let observation = match plugin.open_stream(harness.timeout).await {
                Ok(()) => Observation::pass("serves a new stream"),
                Err(failure) => Observation::warn(failure),
            };
            observations.insert(identity.clone(), observation);
        }
    }
    Ok(observations)
}

pub(super) const DELETED_SOCKET: Definition = Definition {
    name: "deleted-socket",
    why: "Without its socket the plugin is deregistered, until something restarts it.",
};

pub(super) async fn deleted_socket(harness: &mut Harness) -> Result<Observations, Stop> {
    let registers = |plugin: &Identity, _: &mut _| plugin.mechanism != Mechanism::Endpoint;
    let lost: Vec<_> = harness.registered.extract_if(.., registers).collect();

    let mut wait = OPTIONAL_WAIT;
    for (_, plugin) in &lost {
        // The plugin may have removed it already.
        let _ = fs::remove_file(&plugin.socket);
        if plugin.mechanism == Mechanism::KubeletSocket {
            wait = SOCKET_POLL_WAIT;
        }
    }
    harness.wait_for_all(harness.timeout.min(wait)).await;

    // The streams have stayed open until here, so that their end is not what a plugin reacts to.
    drop(lost);
    Ok(of_registration(harness, Verdict::Warn))
}

pub(super) const KILL: Definition = Definition {
    name: "kill-9",
    why: "After a crash or a reboot, the old socket is still there.",
};

pub(super) async fn kill(harness: &mut Harness) -> Result<Observations, Stop> {
    harness.kill_plugin().await?;
    harness.start_plugin()?;
    harness.wait_for_all(harness.timeout).await;
    Ok(of_registration(harness, Verdict::Fail))
}
