//! Lists all cases, and runs them in order.

mod claims;
mod csi_calls;
mod devices;
mod disruption;
mod endpoint;
mod overlap;
mod recovery;
mod registration;
mod shutdown;
mod volumes;

use claims::PreparedClaims;
use disruption::DisruptionRunner;
use nodeplug_wire::proto::dra::v1::Claim;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN};
use volumes::TestVolume;
pub use volumes::Volumes;

use super::harness::Harness;
use super::kubelet::{Identity, Mechanism, Plugin};
use super::observation::{CaseDefinition, Observation};
use super::report::{Report, Verdict};
use crate::error::FailedStep;

pub(super) const ALL: &[CaseDefinition] = &[
    registration::REGISTERS,
    registration::NAME,
    registration::VERSIONS,
    endpoint::NODE_INFO,
    endpoint::DEVICE_LIST,
    endpoint::ENDPOINT,
    registration::AUTHORITY,
    registration::DEADLINES,
    registration::NOTIFY,
    csi_calls::NODE_CALLS,
    devices::PREFERENCE,
    devices::ALLOCATE,
    claims::CLAIMS,
    volumes::LIFECYCLE,
    volumes::REPEAT,
    volumes::DATA,
    volumes::READ_ONLY,
    volumes::KILL,
    volumes::CLEANUP,
    recovery::KUBELET_RESTART,
    recovery::DROPPED_STREAM,
    recovery::DELETED_SOCKET,
    recovery::KILL,
    overlap::OVERLAP,
    overlap::SECOND_REGISTER,
    shutdown::SIGTERM,
];

/// The user's settings for the cases, in addition to the plugin's command.
#[derive(Debug, Clone, Default)]
pub(super) struct Inputs {
    /// How many plugins the command must start, if the user specified a number.
    pub(super) plugin_count: Option<usize>,
    pub(super) claims: Vec<Claim>,
    pub(super) volumes: Option<Volumes>,
}

/// The volume or ResourceClaims that a case has set up and not yet cleaned up. This is stored
/// outside the future that runs the cases, so that cleanup can still run after an interrupt drops
/// that future.
#[derive(Default)]
pub(super) struct PendingCleanup {
    test_volume: Option<TestVolume>,
    claims: Option<PreparedClaims>,
}

impl PendingCleanup {
    /// Cleans up, and returns a description of anything that is left. Only one case runs at a time,
    /// so at most one of the fields is set.
    pub(super) async fn clean_up(self, harness: &mut Harness) -> Option<String> {
        match (self.test_volume, self.claims) {
            (Some(test_volume), _) => test_volume.clean_up_after_interrupt(harness).await,
            (None, claims) => claims?.clean_up_after_interrupt().await,
        }
    }
}

pub(super) async fn run(
    harness: &mut Harness,
    inputs: &Inputs,
    pending: &mut PendingCleanup,
    report: &mut Report,
) -> Result<(), FailedStep> {
    harness.start_plugin()?;
    let count = inputs.plugin_count.unwrap_or(1).max(1);
    let mut plugins = harness.discover_initial_plugins(count).await;
    // A driver that is reachable through both `--csi-endpoint` and a registrar is a single plugin.
    // Keep the registrar's entry, because that is how a kubelet would see the driver.
    let found_by_watcher = harness
        .discovered
        .iter()
        .filter(|identity| identity.mechanism == Mechanism::Watcher);
    for with_registrar in found_by_watcher {
        plugins.remove(&Identity {
            mechanism: Mechanism::CsiEndpoint,
            ..with_registrar.clone()
        });
    }
    let initially_discovered = harness.discovered.clone();
    registration::record_missing_plugins(harness, plugins.len(), count, report);

    for (identity, mut plugin) in plugins {
        report.add_plugin(&identity);
        // Skip the remaining cases for a plugin that a kubelet would not register. The plugin would
        // receive no calls, and would have no registration to recover.
        if run_handshake_cases(harness, &mut plugin, report).await {
            run_type_specific_cases(harness, &plugin, inputs, pending, report).await;
            harness.mark_registered(plugin).await;
        }
    }

    if let Some(settings) = &inputs.volumes {
        volumes::run(harness, settings, &mut pending.test_volume, report).await?;
    }
    run_disruptions(harness, report).await?;

    for identity in harness.discovered.difference(&initially_discovered) {
        report.add_plugin(identity);
        report.record(
            identity,
            registration::REGISTERS,
            registration::late_registration_warning(harness),
        );
    }
    Ok(())
}

/// Runs the cases of the first handshake. Returns whether a kubelet would accept the plugin.
async fn run_handshake_cases(harness: &Harness, plugin: &mut Plugin, report: &mut Report) -> bool {
    let (timeout, identity) = (harness.timeout, plugin.identity());
    // `record` records one result, and returns whether no case has failed so far.
    let mut is_accepted = true;
    let mut record = |case, observation: Observation| {
        is_accepted &= observation.verdict != Verdict::Fail;
        report.record(&identity, case, observation.fatal_on_failure());
        is_accepted
    };

    record(
        registration::REGISTERS,
        registration::describe_mechanism(plugin),
    );
    let mut is_valid = record(registration::NAME, registration::check_name(plugin));
    if plugin.mechanism != Mechanism::CsiEndpoint {
        is_valid = record(registration::VERSIONS, registration::check_versions(plugin));
    }
    // The scripted kubelet rejects a `Register` call that has an invalid name or version. The
    // plugin may have stopped serving after that rejection, so do not call its endpoint.
    if plugin.mechanism == Mechanism::KubeletSocket && !is_valid {
        return false;
    }

    let case = match plugin.info.r#type.as_str() {
        CSI_PLUGIN => endpoint::NODE_INFO,
        DEVICE_PLUGIN => endpoint::DEVICE_LIST,
        _ => endpoint::ENDPOINT,
    };
    record(case, endpoint::check_first_calls(plugin, timeout).await);
    if !record(
        registration::AUTHORITY,
        registration::check_authority(plugin, timeout).await,
    ) {
        return false;
    }

    if plugin.mechanism == Mechanism::Watcher {
        if !record(
            registration::DEADLINES,
            registration::check_deadlines(plugin).await,
        ) {
            return false;
        }
        // `NotifyRegistrationStatus` tells the plugin that it is registered, so this call comes
        // last. If the call fails, the remaining cases still run, because kubelets before 1.36 keep
        // the plugin registered.
        report.record(
            &identity,
            registration::NOTIFY,
            registration::check_notify(plugin).await,
        );
    }
    true
}

/// Runs the cases for the calls that are specific to the plugin's type. These cases leave no state
/// behind.
async fn run_type_specific_cases(
    harness: &Harness,
    plugin: &Plugin,
    inputs: &Inputs,
    pending: &mut PendingCleanup,
    report: &mut Report,
) {
    let (timeout, identity) = (harness.timeout, &plugin.identity());
    match plugin.info.r#type.as_str() {
        CSI_PLUGIN if report.is_selected(csi_calls::NODE_CALLS) => {
            let observation = csi_calls::check_node_calls(plugin, timeout).await;
            report.record(identity, csi_calls::NODE_CALLS, observation);
        }
        DRA_PLUGIN if report.is_selected(claims::CLAIMS) => {
            let observation =
                claims::check_claims(plugin, &inputs.claims, &mut pending.claims).await;
            report.record(identity, claims::CLAIMS, observation);
        }
        DEVICE_PLUGIN => {
            if report.is_selected(devices::PREFERENCE)
                && let Some(observation) = devices::check_preference(plugin, timeout).await
            {
                report.record(identity, devices::PREFERENCE, observation);
            }
            if report.is_selected(devices::ALLOCATE) {
                let observation = devices::check_allocate(plugin, timeout).await;
                report.record(identity, devices::ALLOCATE, observation);
            }
        }
        _ => {}
    }
}

/// Runs the disruptive cases, each against the plugins that it applies to.
async fn run_disruptions(harness: &mut Harness, report: &mut Report) -> Result<(), FailedStep> {
    let any_plugin = |_: &Identity| true;
    let uses_registration = |plugin: &Identity| plugin.mechanism != Mechanism::CsiEndpoint;
    let is_device_plugin = |plugin: &Identity| plugin.plugin_type == DEVICE_PLUGIN;
    let calls_register = |plugin: &Identity| plugin.mechanism == Mechanism::KubeletSocket;

    let mut runner = DisruptionRunner::new(harness, report);
    runner
        .run(
            recovery::KUBELET_RESTART,
            uses_registration,
            recovery::check_kubelet_restart,
        )
        .await?;
    runner
        .run(
            recovery::DROPPED_STREAM,
            is_device_plugin,
            recovery::check_dropped_stream,
        )
        .await?;
    runner
        .run(
            recovery::DELETED_SOCKET,
            uses_registration,
            recovery::check_deleted_socket,
        )
        .await?;
    runner
        .run(recovery::KILL, any_plugin, recovery::check_kill)
        .await?;
    runner
        .run(overlap::OVERLAP, any_plugin, overlap::check_overlap)
        .await?;
    runner
        .run(
            overlap::SECOND_REGISTER,
            calls_register,
            overlap::check_second_register,
        )
        .await?;
    runner
        .run(shutdown::SIGTERM, any_plugin, shutdown::check_sigterm)
        .await
}
