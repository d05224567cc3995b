//! Checks the volumes of `nodeplug run`.
//!
//! Codes: `volume-driver-missing`, `volume-unhealthy`, `host-warning`, and `plugin-hangs` for a
//! driver that has no registrar.

use std::collections::BTreeMap;

use nodeplug_wire::handshake::CallFailureKind;
use nodeplug_wire::proto::registration::CSI_PLUGIN;

use crate::doctor::facts::engines::{HostedVolume, HostedVolumes};
use crate::doctor::facts::host::{HostFacts, HostedPlugin};
use crate::doctor::report::{Finding, Fix, Report, Severity};
use crate::doctor::shell::quote;

pub(super) fn check(hosted: &HostedVolumes, plugins: &[HostedPlugin], report: &mut Report) {
    for plugin in plugins {
        check_csi_endpoint(plugin, report);
    }
    let is_registered = |driver: &str| {
        plugins
            .iter()
            .any(|it| it.name.as_deref() == Some(driver) && it.state == "registered")
    };
    let mut without_driver: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for volume in hosted.volumes.iter().filter(|it| it.state != "retained") {
        if !is_registered(&volume.driver) {
            without_driver
                .entry(&volume.driver)
                .or_default()
                .push(&volume.name);
        } else if let Some(finding) = check_health(volume) {
            report.add(finding);
        } else if volume.health.as_deref() == Some("unknown") {
            report.skip(
                format!("the volume {}", volume.name),
                "its driver has not reported its condition",
            );
        }
    }

    for (driver, volumes) in without_driver {
        let fix = Fix::with_command(
            "Start the driver. If it is running, see why it is not registered:",
            "nodeplug status",
        );
        let message = "this CSI driver is not registered, so its volumes cannot be mounted, unmounted or removed";
        let finding = Finding::error("volume-driver-missing", driver, message, fix);
        report.add(
            finding
                .with_plugin(driver)
                .with_evidence([format!("its volumes: {}", volumes.join(", "))]),
        );
    }
}

/// Quotes the host's own warnings, except those that `mount-in-registry` already reports.
pub(super) fn check_warnings(hosted: &HostedVolumes, host: &HostFacts, report: &mut Report) {
    let is_reported = |warning: &str| {
        let mut mounts = host.mounts_in_registry.iter();
        mounts.any(|mount| warning.contains(&format!("{mount}, which is a mount point")))
    };
    let warnings = Vec::from_iter(hosted.warnings.iter().filter(|it| !is_reported(it)));
    if !warnings.is_empty() {
        let message = "the host has warnings about its plugins, its records or its classes";
        let fix = "Follow the advice in each warning. `nodeplug status` and `nodeplug volume list` show them all.";
        let finding = Finding::warning("host-warning", "the plugin host", message, fix);
        report.add(finding.with_evidence(warnings));
    }
}

fn check_csi_endpoint(plugin: &HostedPlugin, report: &mut Report) {
    let (Some(name), Some(response)) = (&plugin.name, &plugin.endpoint_probe) else {
        return;
    };
    match response {
        Ok(()) => report.add_healthy_once(CSI_PLUGIN, name, plugin.path.display()),
        Err(failure) if failure.kind == CallFailureKind::Inaccessible => {
            report.skip(format!("the driver {name}"), &failure.message);
        }
        Err(failure) => {
            let message = format!("the driver does not respond at {}", plugin.path.display());
            let fix = "Read the driver's log, and restart the driver.";
            let finding = Finding::error("plugin-hangs", name, message, fix);
            report.add(finding.with_evidence([&failure.message]).with_plugin(name));
        }
    }
}

fn check_health(volume: &HostedVolume) -> Option<Finding> {
    // An error on a volume that is ready or mounted is only the result of an earlier request.
    let is_stuck = volume.error.is_some() && !["ready", "mounted"].contains(&volume.state.as_str());
    if !is_stuck && volume.health.as_deref() != Some("unhealthy") {
        return None;
    }
    let (message, advice): (String, &str) = match volume.state.as_str() {
        "lost" => (
            "the volume's mount is missing or dead".into(),
            "Restart the containers that use the volume, or mount it again. For its mounts, run:",
        ),
        "mounted" => (
            "the volume is mounted, but it is not healthy".into(),
            "Fix the problem above on the storage system or in the driver. For details, run:",
        ),
        state => (
            format!("the volume's state is {state}, and its last call has failed"),
            "Fix the error above, and read the driver's log. For details, run:",
        ),
    };
    let fix = Fix::with_command(
        advice,
        format!("nodeplug volume inspect {}", quote(&volume.name)),
    );
    let warnings = volume
        .mounts
        .iter()
        .filter_map(|mount| mount.warning.as_ref());
    let problem = volume
        .usage
        .as_ref()
        .and_then(|usage| usage.problem.as_ref());
    // Some drivers report an abnormal condition for every mount outside the kubelet's root.
    let is_only_drivers_report =
        volume.state == "mounted" && problem.is_some() && warnings.clone().count() == 0;
    let severity = if is_only_drivers_report {
        Severity::Warning
    } else {
        Severity::Error
    };
    let finding = Finding::new(severity, "volume-unhealthy", &volume.name, message, fix);
    Some(finding.with_evidence(volume.error.iter().chain(warnings).chain(problem)))
}
