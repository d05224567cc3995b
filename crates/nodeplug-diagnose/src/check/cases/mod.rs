//! Every case, in the order in which they run.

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
use disruption::Series;
use nodeplug_wire::proto::dra::v1::Claim;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN};
use volumes::Trial;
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

/// What the author has asked for beyond the command.
#[derive(Debug, Clone, Default)]
pub(super) struct Inputs {
    /// How many plugins the command has to start, if that is given.
    pub(super) plugin_count: Option<usize>,
    pub(super) claims: Vec<Claim>,
    pub(super) volumes: Option<Volumes>,
}

/// What the cases have set up and not yet undone. It outlives them if they are interrupted.
#[derive(Default)]
pub(super) struct Pending {
    trial: Option<Trial>,
    claims: Option<PreparedClaims>,
}

impl Pending {
    /// Undoes it, and says what is left. Only one case runs at a time.
    pub(super) async fn undo(self, harness: &mut Harness) -> Option<String> {
        match (self.trial, self.claims) {
            (Some(trial), _) => trial.abandon(harness).await,
            (None, claims) => claims?.abandon().await,
        }
    }
}

pub(super) async fn run(
    harness: &mut Harness,
    inputs: &Inputs,
    pending: &mut Pending,
    report: &mut Report,
) -> Result<(), Step> {
    harness.start_plugin()?;
    let count = inputs.plugin_count.unwrap_or(1).max(1);
    let mut plugins = harness.discover_first(count).await;
    // A driver that also has a registrar is one plugin, and is judged as a kubelet would see it.
    let registered = harness
        .seen
        .iter()
        .filter(|one| one.mechanism == Mechanism::Watcher);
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
        // A plugin that a kubelet would not register has no work to do, and nothing to recover to.
        if first_registration(harness, &mut plugin, report).await {
            first_work(harness, &plugin, inputs, pending, report).await;
            harness.admit(plugin).await;
        }
    }

    if let Some(settings) = &inputs.volumes {
        volumes::run(harness, settings, &mut pending.trial, report).await?;
    }
    disturbances(harness, report).await?;

    for identity in harness.seen.difference(&first_seen) {
        report.add_plugin(identity);
        report.record(
            identity,
            registration::REGISTERS,
            registration::came_late(harness),
        );
    }
    Ok(())
}

/// The cases of the first handshake. Says whether a kubelet would take the plugin.
async fn first_registration(harness: &Harness, plugin: &mut Plugin, report: &mut Report) -> bool {
    let (timeout, identity) = (harness.timeout, plugin.identity());
    // Gives whether every case so far has gone well enough.
    let mut is_taken = true;
    let mut record = |case, observation: Observation| {
        is_taken &= observation.verdict != Verdict::Fail;
        report.record(&identity, case, observation.needed_by_the_rest());
        is_taken
    };

    record(registration::REGISTERS, registration::registers(plugin));
    let mut is_valid = record(registration::NAME, registration::name(plugin));
    if plugin.mechanism != Mechanism::Endpoint {
        is_valid = record(registration::VERSIONS, registration::versions(plugin));
    }
    // Its call has been refused, so it need not be serving any more.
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
        // This tells the plugin that it is registered, so it comes last. Older kubelets keep a
        // plugin that fails it.
        report.record(
            &identity,
            registration::NOTIFY,
            registration::notify(plugin).await,
        );
    }
    true
}

/// The cases about a plugin's work that leave nothing behind.
async fn first_work(
    harness: &Harness,
    plugin: &Plugin,
    inputs: &Inputs,
    pending: &mut Pending,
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

/// The cases that do something to the registered plugins, each with those that it is about.
async fn disturbances(harness: &mut Harness, report: &mut Report) -> Result<(), Step> {
    let any = |_: &Identity| true;
    let registers = |plugin: &Identity| plugin.mechanism != Mechanism::Endpoint;
    let has_devices = |plugin: &Identity| plugin.plugin_type == DEVICE_PLUGIN;
    let calls_register = |plugin: &Identity| plugin.mechanism == Mechanism::KubeletSocket;

    let mut series = Series::new(harness, report);
    series
        .run(
            recovery::KUBELET_RESTART,
            registers,
            recovery::kubelet_restart,
        )
        .await?;
    series
        .run(
            recovery::DROPPED_STREAM,
            has_devices,
            recovery::dropped_stream,
        )
        .await?;
    series
        .run(
            recovery::DELETED_SOCKET,
            registers,
            recovery::deleted_socket,
        )
        .await?;
    series.run(recovery::KILL, any, recovery::kill).await?;
    series.run(overlap::OVERLAP, any, overlap::overlap).await?;
    series
        .run(
            overlap::SECOND_REGISTER,
            calls_register,
            overlap::second_register,
        )
        .await?;
    series.run(shutdown::SIGTERM, any, shutdown::sigterm).await
}
