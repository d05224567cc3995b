//! The cases that simulate a rolling update in which the new instance starts before the old
//! instance stops.

use std::mem;
use std::time::Duration;

use nodeplug_wire::is_listening;
use nodeplug_wire::proto::registration::DRA_PLUGIN;
use tokio::time::{Instant, sleep};

use super::disruption::{Observations, Stop, for_each};
use crate::harness::{Harness, OPTIONAL_WAIT, Plugins, wait_for_exit};
use crate::kubelet::{Identity, Mechanism, Plugin};
use crate::observation::{Definition, Observation};

/// The delay before the second instance starts. Some plugins put their start time, in seconds, in
/// the socket's name. A real update is never fast enough for two instances to get the same name.
const TIME_BETWEEN_STARTS: Duration = Duration::from_secs(1);
/// A plugin that is already registered may call `Register` again, and the kubelet may reject that
/// call. This is how long to wait for the plugin's reaction to the rejection.
const SETTLE_TIME: Duration = Duration::from_secs(1);

const OLD_KUBELETS: &str = "up to 1.34";
const NEW_KUBELETS: &str = "after 1.34";

pub(super) const OVERLAP: Definition = Definition {
    name: "overlap",
    why: "With maxSurge, the old pod stops after the new one has started.",
};

pub(super) async fn overlap(harness: &mut Harness) -> Result<Observations, Stop> {
    let old = start_successor(harness).await?;
    if let Some(observations) = judge_early_exit(harness, "while the first is running") {
        return Ok(observations);
    }

    // A new instance that has not registered yet may legitimately be waiting for the old one to
    // exit, so it gets the full timeout.
    let wait = if harness.all_registered() {
        OPTIONAL_WAIT
    } else {
        harness.timeout
    };
    stop_predecessor(harness, &old).await?;
    let stopped_at = Instant::now();

    let deregistration_of =
        |new: &Plugin| deregistered_by_name(&old[&new.identity()], new, stopped_at);
    let stays_registered = |new: &Plugin| is_served(new) && deregistration_of(new).is_none();
    harness
        .wait_until(harness.timeout.min(wait), stays_registered)
        .await;

    let observations = for_each(harness, |identity| {
        let Some(new) = harness.registered.get(identity) else {
            return Observation::warn(harness.why_not_registered(Some(identity)));
        };
        match deregistration_of(new) {
            Some(warning) => warning,
            None if is_served(new) => Observation::pass("the new instance stays registered"),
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
fn deregistered_by_name(
    old: &Plugin,
    new: &Plugin,
    old_stopped_at: Instant,
) -> Option<Observation> {
    match old.mechanism {
        Mechanism::KubeletSocket if new.registered_during_stream_of(old) => {
            let seen = "the end of the old stream takes the devices offline, and the new instance \
                        does not register again";
            Some(Observation::warn(seen).on_kubelets(OLD_KUBELETS))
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

fn is_served(plugin: &Plugin) -> bool {
    match plugin.mechanism {
        // The kubelet sends all calls over the stream's connection, so only the stream matters.
        Mechanism::KubeletSocket => !plugin.has_lost_stream(),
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
        losses.push(match old.server_of(path) {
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

pub(super) const SECOND_REGISTER: Definition = Definition {
    name: "second-register",
    why: "Newer kubelets reject Register for a socket that still has an open ListAndWatch stream. \
          With maxSurge, the old pod's stream is still open.",
};

pub(super) async fn second_register(harness: &mut Harness) -> Result<Observations, Stop> {
    harness.kubelet.socket().refuse_second_call(true);
    let result = overlap_with_refusals(harness).await;
    harness.kubelet.socket().refuse_second_call(false);

    let on_new_kubelets = |(identity, observation): (Identity, Observation)| {
        (identity, observation.on_kubelets(NEW_KUBELETS))
    };
    Ok(result?.into_iter().map(on_new_kubelets).collect())
}

async fn overlap_with_refusals(harness: &mut Harness) -> Result<Observations, Stop> {
    let old = start_successor(harness).await?;
    if let Some(observations) = judge_early_exit(harness, "while the first is running") {
        return Ok(observations);
    }
    stop_predecessor(harness, &old).await?;
    drop(old);

    sleep(SETTLE_TIME).await;
    harness.wait_until(harness.timeout, is_served).await;
    if let Some(observations) = judge_early_exit(harness, "once the first has stopped") {
        return Ok(observations);
    }

    harness.registered.retain(|_, plugin| is_served(plugin));
    Ok(for_each(harness, |identity| {
        if harness.registered.contains_key(identity) {
            Observation::pass("the new instance gets registered")
        } else {
            Observation::warn("the new instance does not retry after its Register call is rejected")
        }
    }))
}

/// Starts a second instance and waits until each of its processes is serving, as a rolling update
/// waits for a pod. Returns the old instance's plugins, whose streams stay open.
async fn start_successor(harness: &mut Harness) -> Result<Plugins, Stop> {
    sleep(TIME_BETWEEN_STARTS).await;
    let old = mem::take(&mut harness.registered);
    harness.start_plugin()?;

    // The new registrar may get its reply from the old driver and register before the new driver
    // is serving, so also wait for a new endpoint socket.
    let has_own_endpoint = |new: &Plugin| {
        let is_old = old[&new.identity()].has_same_socket(new.endpoint());
        !is_old && is_listening(new.endpoint())
    };
    let wait = harness.timeout.min(2 * harness.start_time + OPTIONAL_WAIT);
    harness.wait_until(wait, has_own_endpoint).await;
    Ok(old)
}

async fn stop_predecessor(harness: &mut Harness, old: &Plugins) -> Result<(), Stop> {
    harness.instances.remove_oldest().await;
    let servers: Vec<_> = old.values().flat_map(Plugin::servers).cloned().collect();
    Ok(wait_for_exit(&servers).await?)
}

fn judge_early_exit(harness: &mut Harness, when: &str) -> Option<Observations> {
    let status = harness.instances.exit_status_of_newest()?;
    harness.keep_last_output();
    harness.registered.clear();
    let seen = format!("a second instance exits ({status}) {when}");
    Some(for_each(harness, |_| Observation::warn(&seen)))
}
