//! The cases that check how a plugin registers, and the information that it reports.

use std::time::Duration;

use nodeplug_wire::client::limits::KUBELET_GET_INFO_DEADLINE;
use nodeplug_wire::proto::registration::DRA_PLUGIN;
use tokio::time::Instant;

use crate::harness::Harness;
use crate::kubelet::{Mechanism, Plugin};
use crate::observation::{Definition, Observation};
use crate::report::Report;
use nodeplug_wire::handshake::{self, CallFailureKind, Caller};

pub(super) const REGISTERS: Definition = Definition {
    name: "registers",
    why: "A plugin must keep running, and either create a socket in {root}/plugins_registry or \
          call Register on {root}/device-plugins/kubelet.sock once it is serving. For a CSI \
          driver without a registrar, pass its socket as --csi-endpoint.",
};

pub(super) fn registers(plugin: &Plugin) -> Observation {
    match plugin.mechanism {
        Mechanism::Watcher => Observation::pass("through plugins_registry"),
        Mechanism::KubeletSocket => Observation::pass("through kubelet.sock"),
        Mechanism::Endpoint => Observation::pass("is serving, and is checked without a registrar"),
    }
}

/// Records the plugins that were expected after the first start but did not register.
pub(super) fn record_missing(
    harness: &mut Harness,
    found: usize,
    wanted: usize,
    report: &mut Report,
) {
    if found < wanted {
        harness.keep_last_output();
        let seen = match (found, harness.why_not_registered(None)) {
            (0, reason) => reason + &stray_sockets(harness),
            (_, reason) => {
                format!("{found} of {wanted} plugins registered; for the next one, {reason}")
            }
        };
        report.record_for_command(REGISTERS, Observation::fail(seen).fatal_on_failure());
        return;
    }

    for (socket, discovery_failure) in harness.take_failed_sockets() {
        let (socket, reason) = (socket.display(), discovery_failure.reason);
        let observation = match discovery_failure.mechanism {
            // Only warn: the socket may not be a plugin at all, in which case it only causes noise
            // in the kubelet's log.
            Mechanism::Watcher => {
                Observation::warn(format!("{socket} is in plugins_registry, but {reason}"))
            }
            _ => Observation::fail(reason),
        };
        report.record_for_command(REGISTERS, observation);
    }
}

/// Returns a suffix for the failure message, with hints that the command listens on the wrong path.
fn stray_sockets(harness: &Harness) -> String {
    let root = harness.kubelet.root();
    let mut remark = String::new();
    if let Some(endpoint) = &root.csi_endpoint {
        remark += &format!("; no driver answers at {}", endpoint.display());
    }
    if let Some(socket) = root.stray_socket() {
        remark += &format!("; it is listening at {}", socket.display());
    }
    remark
}

/// Returns the warning for a plugin that registered only after the others had been tested.
pub(super) fn registered_late(harness: &Harness) -> Observation {
    let count = harness.seen.len();
    Observation::warn(format!(
        "the plugin registered long after the others, and was not tested; pass --plugins {count} \
         to wait for it"
    ))
}

pub(super) const NAME: Definition = Definition {
    name: "name",
    why: "Kubernetes rejects a plugin whose name is invalid.",
};

pub(super) fn name(plugin: &Plugin) -> Observation {
    match handshake::check_name(&plugin.info) {
        Ok(()) => Observation::pass("valid"),
        Err(reason) => Observation::fail(reason),
    }
}

pub(super) const VERSIONS: Definition = Definition {
    name: "versions",
    why: "The kubelet rejects a plugin type or version that it does not know.",
};

pub(super) fn versions(plugin: &Plugin) -> Observation {
    if let Err(reason) = handshake::check_type(&plugin.info) {
        return Observation::fail(reason);
    }
    match handshake::choose_version(&plugin.info) {
        Ok(version) => Observation::pass(version),
        Err(reason) => Observation::fail(reason),
    }
}

pub(super) const AUTHORITY: Definition = Definition {
    name: "authority",
    why: "Kubelets send the socket's path as :authority. In Rust, serve through nodeplug-sdk.",
};

pub(super) async fn authority(plugin: &Plugin, timeout: Duration) -> Observation {
    let caller = Caller::within(timeout);

    if plugin.mechanism == Mechanism::Watcher {
        let socket = &plugin.socket;
        let escaped = handshake::kubelet_authority(socket);
        if let Err(failure) = caller.with_authority(&escaped).get_info(socket).await {
            return Observation::fail(format!(
                "the plugin rejects the :authority of kubelets from 1.29: {failure}"
            ))
            .on_kubelets("from 1.29");
        }

        let raw = socket.display().to_string();
        if let Err(failure) = caller.with_authority(&raw).get_info(socket).await {
            return Observation::warn(format!(
                "the plugin rejects the :authority of kubelets up to 1.28: {failure}"
            ))
            .on_kubelets("up to 1.28");
        }
    }

    // Only kubelets up to 1.25 send the path as `:authority` to an endpoint. Those kubelets do not
    // support DRA, so a DRA driver may reject that value.
    let plugin_type = &plugin.info.r#type;
    let raw = plugin.endpoint().display().to_string();
    let old_kubelet = caller.with_authority(&raw);
    let answer = old_kubelet
        .probe_endpoint(plugin_type, plugin.endpoint())
        .await;
    match answer {
        Err(failure) if failure.kind == CallFailureKind::NotGrpc && plugin_type != DRA_PLUGIN => {
            Observation::warn("the endpoint rejects the :authority of kubelets up to 1.25")
                .on_kubelets("up to 1.25")
        }
        _ => Observation::pass("accepts every :authority that kubelets send"),
    }
}

pub(super) const DEADLINES: Definition = Definition {
    name: "deadlines",
    why: "The kubelet's GetInfo call times out after 1 s.",
};

pub(super) async fn deadlines(plugin: &Plugin) -> Observation {
    let caller = Caller::within(KUBELET_GET_INFO_DEADLINE);
    let started = Instant::now();
    if let Err(failure) = caller.get_info(&plugin.socket).await {
        return Observation::fail(failure);
    }
    Observation::pass(format!("GetInfo took {:.1?}", started.elapsed()))
}

pub(super) const NOTIFY: Definition = Definition {
    name: "notify",
    why: "From 1.36, the kubelet drops a plugin whose NotifyRegistrationStatus fails or takes over \
          5 s.",
};

pub(super) async fn notify(plugin: &Plugin) -> Observation {
    match plugin.notify_registered().await {
        Ok(()) => Observation::pass("accepts NotifyRegistrationStatus"),
        Err(failure) => Observation::fail(failure).on_kubelets("from 1.36"),
    }
}
