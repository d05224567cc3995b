//! The cases that check how a plugin registers, and the information that it reports.

use std::time::Duration;

use nodeplug_wire::client::limits::KUBELET_GET_INFO_DEADLINE;
use nodeplug_wire::proto::registration::DRA_PLUGIN;
use tokio::time::Instant;

use crate::harness::Harness;
use crate::kubelet::{Mechanism, Plugin};
use crate::observation::{CaseDefinition, Observation};
use crate::report::Report;
use nodeplug_wire::handshake::{self, CallFailureKind, Caller};

pub(super) const REGISTERS: CaseDefinition = CaseDefinition {
    name: "registers",
    why: "A plugin must keep running, and either create a socket in {root}/plugins_registry or \
          call Register on {root}/device-plugins/kubelet.sock once it is serving. For a CSI \
          driver without a registrar, pass its socket as --csi-endpoint.",
};

pub(super) fn describe_mechanism(plugin: &Plugin) -> Observation {
    match plugin.mechanism {
        Mechanism::Watcher => Observation::pass("through plugins_registry"),
        Mechanism::KubeletSocket => Observation::pass("through kubelet.sock"),
        Mechanism::CsiEndpoint => {
            Observation::pass("is serving, and is checked without a registrar")
        }
    }
}

/// Records the plugins that were expected after the first start but did not register.
pub(super) fn record_missing_plugins(
    harness: &mut Harness,
    found: usize,
    wanted: usize,
    report: &mut Report,
) {
    if found < wanted {
        harness.save_last_output();
        let seen = match (found, harness.why_not_registered(None)) {
            (0, reason) => reason + &wrong_path_hints(harness),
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

/// Returns a suffix for the failure message, with any evidence that the plugin listens on the wrong
/// path.
fn wrong_path_hints(harness: &Harness) -> String {
    let root = harness.kubelet.root();
    let mut hints = String::new();
    if let Some(endpoint) = &root.csi_endpoint {
        hints += &format!("; no driver answers at {}", endpoint.display());
    }
    if let Some(socket) = root.find_misplaced_socket() {
        hints += &format!("; it is listening at {}", socket.display());
    }
    hints
}

/// Returns the warning for a plugin that registered only after the others had been tested.
pub(super) fn late_registration_warning(harness: &Harness) -> Observation {
    let count = harness.discovered.len();
    Observation::warn(format!(
        "the plugin registered long after the others, and was not tested; pass --plugins {count} \
         to wait for it"
    ))
}

pub(super) const NAME: CaseDefinition = CaseDefinition {
    name: "name",
    why: "Kubernetes rejects a plugin whose name is invalid.",
};

pub(super) fn check_name(plugin: &Plugin) -> Observation {
    match handshake::check_name(&plugin.info) {
        Ok(()) => Observation::pass("valid"),
        Err(reason) => Observation::fail(reason),
    }
}

pub(super) const VERSIONS: CaseDefinition = CaseDefinition {
    name: "versions",
    why: "The kubelet rejects a plugin type or version that it does not know.",
};

pub(super) fn check_versions(plugin: &Plugin) -> Observation {
    if let Err(reason) = handshake::check_type(&plugin.info) {
        return Observation::fail(reason);
    }
    match handshake::choose_version(&plugin.info) {
        Ok(version) => Observation::pass(version),
        Err(reason) => Observation::fail(reason),
    }
}

pub(super) const AUTHORITY: CaseDefinition = CaseDefinition {
    name: "authority",
    why: "Kubelets send the socket's path as :authority. In Rust, serve through nodeplug-sdk.",
};

pub(super) async fn check_authority(plugin: &Plugin, timeout: Duration) -> Observation {
    let caller = Caller::with_deadline(timeout);

    if plugin.mechanism == Mechanism::Watcher {
        let socket = &plugin.socket;
        let escaped = handshake::kubelet_authority(socket);
        if let Err(failure) = caller.with_authority(&escaped).get_info(socket).await {
            return Observation::fail(format!(
                "the plugin rejects the :authority of kubelets from 1.29: {failure}"
            ))
            .with_kubelet_versions("from 1.29");
        }

        let raw = socket.display().to_string();
        if let Err(failure) = caller.with_authority(&raw).get_info(socket).await {
            return Observation::warn(format!(
                "the plugin rejects the :authority of kubelets up to 1.28: {failure}"
            ))
            .with_kubelet_versions("up to 1.28");
        }
    }

    // Only kubelets up to 1.25 send the path as `:authority` to an endpoint. Those kubelets do not
    // support DRA, so a DRA driver may reject that value.
    let plugin_type = &plugin.info.r#type;
    let raw = plugin.endpoint().display().to_string();
    let old_kubelet = caller.with_authority(&raw);
    let response = old_kubelet
        .probe_endpoint(plugin_type, plugin.endpoint())
        .await;
    match response {
        Err(failure) if failure.kind == CallFailureKind::NotGrpc && plugin_type != DRA_PLUGIN => {
            Observation::warn("the endpoint rejects the :authority of kubelets up to 1.25")
                .with_kubelet_versions("up to 1.25")
        }
        _ => Observation::pass("accepts every :authority that kubelets send"),
    }
}

pub(super) const DEADLINES: CaseDefinition = CaseDefinition {
    name: "deadlines",
    why: "The kubelet's GetInfo call times out after 1 s.",
};

pub(super) async fn check_deadlines(plugin: &Plugin) -> Observation {
    let caller = Caller::with_deadline(KUBELET_GET_INFO_DEADLINE);
    let started = Instant::now();
    if let Err(failure) = caller.get_info(&plugin.socket).await {
        return Observation::fail(failure);
    }
    Observation::pass(format!("GetInfo took {:.1?}", started.elapsed()))
}

pub(super) const NOTIFY: CaseDefinition = CaseDefinition {
    name: "notify",
    why: "From 1.36, the kubelet drops a plugin whose NotifyRegistrationStatus fails or takes over \
          5 s.",
};

pub(super) async fn check_notify(plugin: &Plugin) -> Observation {
    match plugin.notify_registered().await {
        Ok(()) => Observation::pass("accepts NotifyRegistrationStatus"),
        Err(failure) => Observation::fail(failure).with_kubelet_versions("from 1.36"),
    }
}
