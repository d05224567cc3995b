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
use super::observation::{Definition, Observation};
use super::report::{Report, Verdict};
use crate::error::Step;

pub(super) const ALL: &[Definition] = &[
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

/// The volume or claims that a case has set up and not yet cleaned up. This lives outside the
/// cases' future, so that cleanup can still run after an interrupt drops that future.
#[derive(Default)]
pub(super) struct PendingCleanup {
    test_volume: Option<TestVolume>,
    claims: Option<PreparedClaims>,
}

impl PendingCleanup {
    /// Cleans up, and returns a description of anything that is left. Only one case runs at a time,
    /// so at most one of the fields is set.
    pub(super) async fn undo(self, harness: &mut Harness) -> Option<String> {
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
) -> Result<(), Step> {
    harness.start_plugin()?;
    let count = inputs.plugin_count.unwrap_or(1).max(1);
    let mut plugins = harness.discover_first(count).await;
    // A driver that is reachable through both `--csi-endpoint` and a registrar is a single plugin.
    // Keep the registrar's entry, because that is how a kubelet would see the driver.
    let registered = harness
        .seen
        .iter()
        .filter(|registration| registration.mechanism == Mechanism::Watcher);
    for with_registrar in registered {
        plugins.remove(&Identity {
            mechanism: Mechanism::Endpoint,
            ..with_registrar.clone()
        });
    }
    let first_seen = harness.seen.clone();
    registration::record_missing(harness, plugins.len(), count, report);

    for (identity, mut plugin) in plugins {
        report.add_plugin(&identity);
        // Skip the remaining cases for a plugin that a kubelet would not register. It would receive
        // no calls, and has no registration to recover.
        if first_registration(harness, &mut plugin, report).await {
            type_specific_cases(harness, &plugin, inputs, pending, report).await;
            harness.mark_registered(plugin).await;
        }
    }

    if let Some(settings) = &inputs.volumes {
        volumes::run(harness, settings, &mut pending.test_volume, report).await?;
    }
    run_disruptions(harness, report).await?;

    for identity in harness.seen.difference(&first_seen) {
        report.add_plugin(identity);
        report.record(
            identity,
            registration::REGISTERS,
            registration::registered_late(harness),
        );
    }
    Ok(())
}

/// Runs the cases of the first handshake. Returns whether a kubelet would accept the plugin.
async fn first_registration(harness: &Harness, plugin: &mut Plugin, report: &mut Report) -> bool {
    let (timeout, identity) = (harness.timeout, plugin.identity());
    // `record` records one result, and returns whether no case has failed so far.
    let mut is_accepted = true;
    let mut record = |case, observation: Observation| {
        is_accepted &= observation.verdict != Verdict::Fail;
        report.record(&identity, case, observation.fatal_on_failure());
        is_accepted
    };

    record(registration::REGISTERS, registration::registers(plugin));
    let mut is_valid = record(registration::NAME, registration::name(plugin));
    if plugin.mechanism != Mechanism::Endpoint {
        is_valid = record(registration::VERSIONS, registration::versions(plugin));
    }
    // The plugin's `Register` call was rejected, so it may have stopped serving.
    if plugin.mechanism == Mechanism::KubeletSocket && !is_valid {
        return false;
    }

    let case = match plugin.info.r#type.as_str() {
        CSI_PLUGIN => endpoint::NODE_INFO,
        DEVICE_PLUGIN => endpoint::DEVICE_LIST,
        _ => endpoint::ENDPOINT,
    };
    record(case, endpoint::first_calls(plugin, timeout).await);
    if !record(
        registration::AUTHORITY,
        registration::authority(plugin, timeout).await,
    ) {
        return false;
    }

    if plugin.mechanism == Mechanism::Watcher {
        if !record(
            registration::DEADLINES,
            registration::deadlines(plugin).await,
        ) {
            return false;
        }
        // This call tells the plugin that it is registered, so it runs last. If it fails, the other
        // cases still run, because older kubelets keep the plugin registered in that case.
        report.record(
            &identity,
            registration::NOTIFY,
            registration::notify(plugin).await,
        );
    }
    true
}

/// Runs the cases for the calls that are specific to the plugin's type. They leave no state behind.
async fn type_specific_cases(
    harness: &Harness,
    plugin: &Plugin,
    inputs: &Inputs,
    pending: &mut PendingCleanup,
    report: &mut Report,
) {
    let (timeout, identity) = (harness.timeout, &plugin.identity());
    match plugin.info.r#type.as_str() {
        CSI_PLUGIN if report.includes(csi_calls::NODE_CALLS) => {
            let observation = csi_calls::node_calls(plugin, timeout).await;
            report.record(identity, csi_calls::NODE_CALLS, observation);
        }
        DRA_PLUGIN if report.includes(claims::CLAIMS) => {
            let observation = claims::claims(plugin, &inputs.claims, &mut pending.claims).await;
            report.record(identity, claims::CLAIMS, observation);
        }
        DEVICE_PLUGIN => {
            if report.includes(devices::PREFERENCE)
                && let Some(observation) = devices::preference(plugin, timeout).await
            {
                report.record(identity, devices::PREFERENCE, observation);
            }
            if report.includes(devices::ALLOCATE) {
                let observation = devices::allocate(plugin, timeout).await;
                report.record(identity, devices::ALLOCATE, observation);
            }
        }
        _ => {}
    }
}

/// Runs the disruptive cases, each against the plugins that it applies to.
async fn run_disruptions(harness: &mut Harness, report: &mut Report) -> Result<(), Step> {
    let any = |_: &Identity| true;
    let registers = |plugin: &Identity| plugin.mechanism != Mechanism::Endpoint;
    let has_devices = |plugin: &Identity| plugin.plugin_type == DEVICE_PLUGIN;
    let calls_register = |plugin: &Identity| plugin.mechanism == Mechanism::KubeletSocket;

    let mut runner = DisruptionRunner::new(harness, report);
    runner
        .run(
            recovery::KUBELET_RESTART,
            registers,
            recovery::kubelet_restart,
        )
        .await?;
    runner
        .run(
            recovery::DROPPED_STREAM,
            has_devices,
            recovery::dropped_stream,
        )
        .await?;
    runner
        .run(
            recovery::DELETED_SOCKET,
            registers,
            recovery::deleted_socket,
        )
        .await?;
    runner.run(recovery::KILL, any, recovery::kill).await?;
    runner.run(overlap::OVERLAP, any, overlap::overlap).await?;
    runner
        .run(
            overlap::SECOND_REGISTER,
            calls_register,
            overlap::second_register,
        )
        .await?;
    runner.run(shutdown::SIGTERM, any, shutdown::sigterm).await
}
