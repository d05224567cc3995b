//! The cases in which a plugin loses its registration and must register again.

use std::fs;
use std::time::Duration;

use super::disruption::{Observations, Stop, for_each, judge_registration};
use crate::harness::{Harness, OPTIONAL_WAIT};
use crate::kubelet::{Identity, Mechanism};
use crate::observation::{Definition, Observation};
use crate::report::Verdict;

/// How long to wait for a plugin that uses `Register` to notice that its socket was deleted. Many
/// such plugins only poll the socket every few seconds.
const SOCKET_POLL_WAIT: Duration = Duration::from_secs(10);

pub(super) const KUBELET_RESTART: Definition = Definition {
    name: "kubelet-restart",
    why: "A kubelet that restarts forgets all plugins, and deletes the sockets of device plugins.",
};

pub(super) async fn kubelet_restart(harness: &mut Harness) -> Result<Observations, Stop> {
    // A restarting kubelet closes all of its streams.
    harness.registered.clear();
    harness.kubelet.restart()?;
    harness.wait_for_all(harness.timeout).await;

    // A plugin that exits here gets only a warning. Kubernetes would restart its container, and the
    // plugin would then register again.
    if harness.instances.have_all_exited() {
        harness.registered.clear();
        let seen = "the plugin exits, and relies on being restarted";
        return Ok(for_each(harness, |_| Observation::warn(seen)));
    }

    let mut observations = judge_registration(harness, Verdict::Fail);
    for (identity, plugin) in &harness.registered {
        // The warning applies only to kubelets up to 1.24. Later kubelets also follow symlinks in
        // their startup scan.
        if plugin.mechanism == Mechanism::Watcher && plugin.socket.is_symlink() {
            let seen = "the socket is a symlink, which the kubelet follows when it is created \
                        but not after a restart";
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
    why: "The kubelet never reopens a ListAndWatch stream on its own, so the devices stay offline.",
};

pub(super) async fn dropped_stream(harness: &mut Harness) -> Result<Observations, Stop> {
    let registered = &mut harness.registered;
    registered.retain(|plugin, _| plugin.mechanism != Mechanism::KubeletSocket);
    harness
        .wait_for_all(harness.timeout.min(OPTIONAL_WAIT))
        .await;
    let mut observations = judge_registration(harness, Verdict::Warn);

    // A device plugin that uses `plugins_registry` stays registered as long as its socket exists,
    // so it only has to serve a new stream.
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
    why: "A plugin that does not recreate its socket stays deregistered until it is restarted.",
};

pub(super) async fn deleted_socket(harness: &mut Harness) -> Result<Observations, Stop> {
    let registers = |plugin: &Identity, _: &mut _| plugin.mechanism != Mechanism::Endpoint;
    let lost: Vec<_> = harness.registered.extract_if(.., registers).collect();

    let mut wait = OPTIONAL_WAIT;
    for (_, plugin) in &lost {
        // The plugin may have removed its socket already.
        let _ = fs::remove_file(&plugin.socket);
        if plugin.mechanism == Mechanism::KubeletSocket {
            wait = SOCKET_POLL_WAIT;
        }
    }
    harness.wait_for_all(harness.timeout.min(wait)).await;

    // Close the streams only now, so that the plugins react to the deleted socket and not to the
    // end of a stream.
    drop(lost);
    Ok(judge_registration(harness, Verdict::Warn))
}

pub(super) const KILL: Definition = Definition {
    name: "kill-9",
    why: "After a crash or a reboot, the old socket is still there.",
};

pub(super) async fn kill(harness: &mut Harness) -> Result<Observations, Stop> {
    harness.kill_plugin().await?;
    harness.start_plugin()?;
    harness.wait_for_all(harness.timeout).await;
    Ok(judge_registration(harness, Verdict::Fail))
}
