//! The cases in which a plugin loses its registration and must register again.

use std::fs;
use std::time::Duration;

use super::disruption::{Abort, Observations, evaluate_each_plugin, evaluate_reregistration};
use crate::harness::{Harness, OPTIONAL_BEHAVIOUR_WAIT};
use crate::kubelet::{Identity, Mechanism};
use crate::observation::{CaseDefinition, Observation};
use crate::report::Verdict;

/// How long to wait for a plugin that uses `Register` to notice that its socket was deleted. Many
/// of those plugins check the socket only every few seconds.
const SOCKET_POLL_WAIT: Duration = Duration::from_secs(10);

pub(super) const KUBELET_RESTART: CaseDefinition = CaseDefinition {
    name: "kubelet-restart",
    why: "A kubelet that restarts forgets all plugins, and deletes the sockets of device plugins.",
};

pub(super) async fn check_kubelet_restart(harness: &mut Harness) -> Result<Observations, Abort> {
    // A restarting kubelet closes all of its streams.
    harness.registered.clear();
    harness.kubelet.restart()?;
    harness.register_all(harness.timeout).await;

    // A plugin that exits here gets only a warning. Kubernetes would restart its container, and the
    // plugin would then register again.
    if harness.instances.have_all_exited() {
        harness.registered.clear();
        let seen = "the plugin exits, and relies on being restarted";
        return Ok(evaluate_each_plugin(harness, |_| Observation::warn(seen)));
    }

    let mut observations = evaluate_reregistration(harness, Verdict::Fail);
    for (identity, plugin) in &harness.registered {
        // Kubelets up to 1.24 follow a symlink that is created while they run, but not one that
        // they find in their startup scan. Later kubelets follow both.
        if plugin.mechanism == Mechanism::Watcher && plugin.socket.is_symlink() {
            let seen = "the socket is a symlink, which the kubelet follows when it is created \
                        but not after a restart";
            observations.insert(
                identity.clone(),
                Observation::warn(seen).with_kubelet_versions("up to 1.24"),
            );
        }
    }
    Ok(observations)
}

pub(super) const DROPPED_STREAM: CaseDefinition = CaseDefinition {
    name: "dropped-stream",
    why: "The kubelet never reopens a ListAndWatch stream on its own, so the devices stay offline.",
};

pub(super) async fn check_dropped_stream(harness: &mut Harness) -> Result<Observations, Abort> {
    let registered = &mut harness.registered;
    registered.retain(|plugin, _| plugin.mechanism != Mechanism::KubeletSocket);
    harness
        .register_all(harness.timeout.min(OPTIONAL_BEHAVIOUR_WAIT))
        .await;
    let mut observations = evaluate_reregistration(harness, Verdict::Warn);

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

pub(super) const DELETED_SOCKET: CaseDefinition = CaseDefinition {
    name: "deleted-socket",
    why: "A plugin that does not recreate its socket stays deregistered until it is restarted.",
};

pub(super) async fn check_deleted_socket(harness: &mut Harness) -> Result<Observations, Abort> {
    let uses_registration =
        |plugin: &Identity, _: &mut _| plugin.mechanism != Mechanism::CsiEndpoint;
    let deregistered: Vec<_> = harness
        .registered
        .extract_if(.., uses_registration)
        .collect();

    let mut wait = OPTIONAL_BEHAVIOUR_WAIT;
    for (_, plugin) in &deregistered {
        // The plugin may have removed its socket already.
        let _ = fs::remove_file(&plugin.socket);
        if plugin.mechanism == Mechanism::KubeletSocket {
            wait = SOCKET_POLL_WAIT;
        }
    }
    harness.register_all(harness.timeout.min(wait)).await;

    // Close the streams only now, so that the plugins react to the deleted socket and not to the
    // end of a stream.
    drop(deregistered);
    Ok(evaluate_reregistration(harness, Verdict::Warn))
}

pub(super) const KILL: CaseDefinition = CaseDefinition {
    name: "kill-9",
    why: "After a crash or a reboot, the old socket is still there.",
};

pub(super) async fn check_kill(harness: &mut Harness) -> Result<Observations, Abort> {
    harness.kill_plugin().await?;
    harness.start_plugin()?;
    harness.register_all(harness.timeout).await;
    Ok(evaluate_reregistration(harness, Verdict::Fail))
}
