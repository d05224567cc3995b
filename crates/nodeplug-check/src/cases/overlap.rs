//! The cases that simulate a rolling update in which the new instance starts before the old
//! instance stops.

use std::mem;
use std::time::Duration;

use nodeplug_wire::is_listening;
use nodeplug_wire::proto::registration::DRA_PLUGIN;
use tokio::time::{Instant, sleep};

use super::disruption::{Abort, Observations, evaluate_each_plugin};
use crate::harness::{Harness, OPTIONAL_BEHAVIOUR_WAIT, Plugins, wait_for_exit};
use crate::kubelet::{Identity, Mechanism, Plugin};
use crate::observation::{CaseDefinition, Observation};

/// The delay before the second instance starts. Some plugins put their start time, in seconds, in
/// the socket's name. The delay gives the two instances different socket names, as in a real
/// update, which never starts both within one second.
const TIME_BETWEEN_STARTS: Duration = Duration::from_secs(1);
/// How long the `second-register` case waits after the old instance has stopped. Even if the new
/// instance is already registered, it may call `Register` again, and the kubelet may reject that
/// call. The wait gives the new instance time to react to the rejection, for example by exiting.
const REJECTION_REACTION_WAIT: Duration = Duration::from_secs(1);

const OLD_KUBELETS: &str = "up to 1.34";
const NEW_KUBELETS: &str = "after 1.34";

pub(super) const OVERLAP: CaseDefinition = CaseDefinition {
    name: "overlap",
    why: "With maxSurge, the old pod stops after the new one has started.",
};

pub(super) async fn check_overlap(harness: &mut Harness) -> Result<Observations, Abort> {
    let old = start_new_instance(harness).await?;
    if let Some(observations) = warn_if_new_instance_exited(harness, "while the first is running") {
        return Ok(observations);
    }

    // A new instance that has not registered yet may legitimately be waiting for the old one to
    // exit, so it gets the full timeout.
    let wait = if harness.all_registered() {
        OPTIONAL_BEHAVIOUR_WAIT
    } else {
        harness.timeout
    };
    stop_old_instance(harness, &old).await?;
    let stopped_at = Instant::now();

    let find_deregistration =
        |new: &Plugin| warn_if_deregistered_by_name(&old[&new.identity()], new, stopped_at);
    let stays_registered = |new: &Plugin| is_serving(new) && find_deregistration(new).is_none();
    harness
        .register_all_until(harness.timeout.min(wait), stays_registered)
        .await;

    let observations = evaluate_each_plugin(harness, |identity| {
        let Some(new) = harness.registered.get(identity) else {
            return Observation::warn(harness.why_not_registered(Some(identity)));
        };
        match find_deregistration(new) {
            Some(warning) => warning,
            None if is_serving(new) => Observation::pass("the new instance stays registered"),
            None => Observation::warn(describe_lost_sockets(&old[identity], new)),
        }
    });
    harness
        .registered
        .retain(|_, plugin| stays_registered(plugin));
    Ok(observations)
}

/// Returns a warning if stopping the old instance makes the kubelet drop the new one. The kubelet
/// deregisters a plugin by name, even if a newer instance has since registered under that name.
fn warn_if_deregistered_by_name(
    old: &Plugin,
    new: &Plugin,
    old_stopped_at: Instant,
) -> Option<Observation> {
    match old.mechanism {
        Mechanism::KubeletSocket if new.registered_before_stream_ended(old) => {
            let seen = "the end of the old stream takes the devices offline, and the new instance \
                        does not register again";
            Some(Observation::warn(seen).with_kubelet_versions(OLD_KUBELETS))
        }
        Mechanism::Watcher
            if old.info.r#type != DRA_PLUGIN
                && old.socket != new.socket
                && !old.socket.exists()
                && new.discovered_at < old_stopped_at =>
        {
            Some(Observation::warn(format!(
                "each instance has its own socket, and when {} is removed, the kubelet \
                 deregisters the plugin by name",
                old.socket.display()
            )))
        }
        _ => None,
    }
}

fn is_serving(plugin: &Plugin) -> bool {
    match plugin.mechanism {
        // The kubelet sends all calls over the connection of the `ListAndWatch` stream, so only the
        // stream matters.
        Mechanism::KubeletSocket => !plugin.has_stream_ended(),
        _ => {
            plugin.has_same_socket(&plugin.socket)
                && is_listening(&plugin.socket)
                && is_listening(plugin.endpoint())
        }
    }
}

fn describe_lost_sockets(old: &Plugin, new: &Plugin) -> String {
    if new.mechanism == Mechanism::KubeletSocket {
        return "the new instance ends its stream when the old one stops".into();
    }

    let mut losses = Vec::new();
    for path in new.paths().filter(|path| !is_listening(path)) {
        // Servers usually unlink their socket by path, even if another process has since bound that
        // path.
        losses.push(match old.server_at(path) {
            Some(server) if !path.exists() => format!(
                "the new instance's {} was removed when the old {}, which had served that path, \
                 stopped",
                path.display(),
                server.program
            ),
            _ => format!(
                "nothing serves {} once the old instance has stopped",
                path.display()
            ),
        });
    }
    if losses.is_empty() {
        let socket = new.socket.display();
        return format!("the new instance's {socket} was replaced when the old instance stopped");
    }
    losses.join("; ")
}

pub(super) const SECOND_REGISTER: CaseDefinition = CaseDefinition {
    name: "second-register",
    why: "Newer kubelets reject Register for a socket that still has an open ListAndWatch stream. \
          With maxSurge, the old pod's stream is still open.",
};

pub(super) async fn check_second_register(harness: &mut Harness) -> Result<Observations, Abort> {
    harness
        .kubelet
        .socket_mut()
        .set_reject_duplicate_register(true);
    let result = overlap_while_rejecting_duplicates(harness).await;
    harness
        .kubelet
        .socket_mut()
        .set_reject_duplicate_register(false);

    let limit_to_new_kubelets = |(identity, observation): (Identity, Observation)| {
        (identity, observation.with_kubelet_versions(NEW_KUBELETS))
    };
    Ok(result?.into_iter().map(limit_to_new_kubelets).collect())
}

async fn overlap_while_rejecting_duplicates(harness: &mut Harness) -> Result<Observations, Abort> {
    let old = start_new_instance(harness).await?;
    if let Some(observations) = warn_if_new_instance_exited(harness, "while the first is running") {
        return Ok(observations);
    }
    stop_old_instance(harness, &old).await?;
    drop(old);

    sleep(REJECTION_REACTION_WAIT).await;
    harness
        .register_all_until(harness.timeout, is_serving)
        .await;
    if let Some(observations) = warn_if_new_instance_exited(harness, "once the first has stopped") {
        return Ok(observations);
    }

    harness.registered.retain(|_, plugin| is_serving(plugin));
    Ok(evaluate_each_plugin(harness, |identity| {
        if harness.registered.contains_key(identity) {
            Observation::pass("the new instance gets registered")
        } else {
            Observation::warn("the new instance does not retry after its Register call is rejected")
        }
    }))
}

/// Starts a second instance and waits until each of its processes is serving, as a rolling update
/// waits for a pod to become ready. Returns the old instance's plugins, whose streams stay open.
async fn start_new_instance(harness: &mut Harness) -> Result<Plugins, Abort> {
    sleep(TIME_BETWEEN_STARTS).await;
    let old = mem::take(&mut harness.registered);
    harness.start_plugin()?;

    // The new instance's registrar may query the old CSI driver, and register before the new driver
    // is serving. So also wait for a new endpoint socket.
    let has_own_endpoint = |new: &Plugin| {
        let is_old = old[&new.identity()].has_same_socket(new.endpoint());
        !is_old && is_listening(new.endpoint())
    };
    let wait = harness
        .timeout
        .min(2 * harness.startup_duration + OPTIONAL_BEHAVIOUR_WAIT);
    harness.register_all_until(wait, has_own_endpoint).await;
    Ok(old)
}

async fn stop_old_instance(harness: &mut Harness, old: &Plugins) -> Result<(), Abort> {
    harness.instances.stop_oldest().await;
    let servers: Vec<_> = old.values().flat_map(Plugin::servers).cloned().collect();
    Ok(wait_for_exit(&servers).await?)
}

fn warn_if_new_instance_exited(harness: &mut Harness, when: &str) -> Option<Observations> {
    let status = harness.instances.exit_status_of_newest()?;
    harness.save_last_output();
    harness.registered.clear();
    let seen = format!("a second instance exits ({status}) {when}");
    Some(evaluate_each_plugin(harness, |_| Observation::warn(&seen)))
}
