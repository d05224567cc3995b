//! Every case, in the order in which they run.

mod disturbance;
mod endpoint;
mod recovery;
mod registration;
mod shutdown;

use disturbance::Series;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN};

use super::harness::Harness;
use super::kubelet::{Mechanism, Plugin};
use super::report::Report;
use crate::error::Step;

pub(super) async fn run(harness: &mut Harness, report: &mut Report) -> Result<(), Step> {
    harness.start_plugin()?;
    let discovered = harness.discover(harness.timeout).await;
    report.record(
        registration::REGISTERS,
        registration::registers(&discovered),
    );
    let Ok(mut plugin) = discovered else {
        harness.keep_last_output();
        return Ok(());
    };
    report.set_plugin(&plugin.info.r#type, &plugin.info.name);

    first_registration(harness, &mut plugin, report).await;
    // A plugin that a kubelet would not register has nothing to recover to.
    if report.has_failure() {
        return Ok(());
    }
    disturbances(harness, plugin, report).await
}

/// The cases of the first handshake.
async fn first_registration(harness: &Harness, plugin: &mut Plugin, report: &mut Report) {
    let timeout = harness.timeout;

    report.record(registration::NAME, registration::name(plugin));
    report.record(registration::VERSIONS, registration::versions(plugin));

    let case = match plugin.info.r#type.as_str() {
        CSI_PLUGIN => endpoint::NODE_INFO,
        DEVICE_PLUGIN => endpoint::DEVICE_LIST,
        _ => endpoint::ENDPOINT,
    };
    report.record(case, endpoint::first_calls(plugin, timeout).await);
    report.record(
        registration::AUTHORITY,
        registration::authority(plugin, timeout).await,
    );

    // This one tells the plugin that it is registered, so it comes last, and only if that is true.
    if plugin.mechanism == Mechanism::Watcher && !report.has_failure() {
        report.record(
            registration::DEADLINES,
            registration::deadlines(plugin).await,
        );
    }
}

/// The cases that do something to a registered plugin.
async fn disturbances(
    harness: &mut Harness,
    plugin: Plugin,
    report: &mut Report,
) -> Result<(), Step> {
    let is_device_plugin = plugin.is_device_plugin();
    let mut series = Series::new(harness, plugin, report);

    series
        .run(recovery::KUBELET_RESTART, recovery::kubelet_restart)
        .await?;
    if is_device_plugin {
        series
            .run(recovery::DROPPED_STREAM, recovery::dropped_stream)
            .await?;
    }
    series
        .run(recovery::DELETED_SOCKET, recovery::deleted_socket)
        .await?;
    series.run(recovery::KILL, recovery::kill).await?;
    series.run(shutdown::OVERLAP, shutdown::overlap).await?;
    series.run(shutdown::SIGTERM, shutdown::sigterm).await?;
    Ok(())
}
