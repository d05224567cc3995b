//! Checks one node. Each plugin that the node has or should have, or that the node's pods need,
//! gets a [chain](super::chain): a sequence of checks that stops at the first failure.

mod engines;
pub(super) mod file_system;
pub(super) mod host;
mod hosted_volumes;
mod inotify;
mod kubelet;
pub(super) mod pod_mounts;
pub(super) mod readiness;
pub(super) mod taints;

use std::collections::BTreeSet;
use std::fmt;

use nodeplug_kube::migration::{InTreePlugin, MigrationState};

use super::chain::{Chain, ChainResult, run_chain};
use super::device::{self, dra};
use super::plugin::driver_pod::DriverPod;
use super::plugin::{csi, directories, placement, registration};
use super::pod;
use super::volume::in_tree;
use crate::doctor::facts::objects::{DaemonSet, Node, Pod};
use crate::doctor::facts::{NodeContext, PluginKind, PodFacts, Role, Workload};
use crate::doctor::report::{LinkState, Report, UNKNOWN_TYPE};
use crate::survey::Source;

/// One check of a node, which produces one chain.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeCheck {
    Readiness,
    /// A startup taint, identified by its key.
    StartupTaint(String),
    CsiDriver(String),
    Resource(String),
    DraDriver(String),
    /// A plugin whose name is unknown, identified by the `namespace/name` of its DaemonSet or pod.
    Workload(String),
}

impl fmt::Display for NodeCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Readiness | Self::StartupTaint(_) => f.write_str("node"),
            Self::CsiDriver(name) => write!(f, "CSI driver {name}"),
            Self::Resource(name) => write!(f, "resource {name}"),
            Self::DraDriver(name) => write!(f, "DRA driver {name}"),
            Self::Workload(name) => write!(f, "plugin {name}"),
        }
    }
}

impl NodeCheck {
    /// Runs the check and adds its chain to `report`. Returns whether the chain is broken.
    pub(crate) fn run(&self, context: &NodeContext<'_>, report: &mut Report) -> bool {
        run_chain(report, self, |chain| match self {
            Self::Readiness => readiness::check(chain, context),
            Self::StartupTaint(key) => {
                match taints::startup_taints(context).find(|taint| taint.key == *key) {
                    Some(taint) => taints::fail_on_startup_taint(context, taint),
                    None => Ok(()),
                }
            }
            Self::CsiDriver(driver) => {
                csi::check_installed(
                    chain,
                    context,
                    driver,
                    in_tree_plugin_migrated_to(context, driver),
                )?;
                csi::check_links_up_to_registration(chain, context, driver).map(drop)
            }
            Self::Resource(resource) => {
                device::check_resource(chain, context, resource)?;
                if let Some(finding) = device::check_health(context, resource) {
                    chain.warn("health", finding);
                }
                Ok(())
            }
            Self::DraDriver(driver) => dra::check_driver(chain, context, driver, false).map(drop),
            Self::Workload(name) => match context
                .workloads
                .iter()
                .find(|workload| workload.metadata.full_name() == *name)
            {
                Some(workload) => check_unnamed_plugin(chain, context, workload, name),
                None => Ok(()),
            },
        })
    }
}

/// Runs every check of the node. `waiting_pods` lists the pods on the node that may be stuck.
pub(crate) fn check(context: &NodeContext<'_>, waiting_pods: &[PodFacts], report: &mut Report) {
    if NodeCheck::Readiness.run(context, report) {
        return;
    }
    run_chain(report, NodeCheck::Readiness, |chain| {
        let node = context.node;
        chain.require("plugins", &context.installed.daemonsets)?;
        chain.require("plugins", &node.pods)?;
        chain.require("plugins", &node.csinode)?;
        chain.require("plugins", &node.volume_uses)?;
        chain.ok_or_record_skipped(&node.slices);
        Ok(())
    });

    for node_check in applicable_checks(context) {
        if is_optional(context, &node_check) {
            let mut optional_report = Report::default();
            node_check.run(context, &mut optional_report);
            optional_report.downgrade_to_warnings();
            report.merge(optional_report);
        } else {
            node_check.run(context, report);
        }
    }
    if let Ok(controller) = &context.installed.controller {
        in_tree::check_drained(context.node, controller, report);
        in_tree::check_removed(context.node, controller, report);
    }

    for facts in waiting_pods {
        let mut pod_report = Report::default();
        pod::check(context, facts, &mut pod_report);
        report.merge_failures(
            &format!("pod {}", facts.pod.metadata.full_name()),
            pod_report,
        );
    }
}

/// Returns the checks that apply to a Ready node.
pub(crate) fn applicable_checks(context: &NodeContext<'_>) -> Vec<NodeCheck> {
    let mut node_checks = Vec::from_iter(
        taints::startup_taints(context).map(|taint| NodeCheck::StartupTaint(taint.key.clone())),
    );

    let mut drivers = needed_drivers(context);
    for driver in context.csi_drivers() {
        let workload = select_csi_workload(context, driver);
        let is_meant_for_node = workload.is_some_and(|workload| {
            workload.pod.is_some()
                || !placement::find_exclusion(context, workload)
                    .is_some_and(|obstacle| obstacle.is_for_os_or_role())
        });
        if is_meant_for_node || context.node.listed_driver(driver).is_some() {
            drivers.insert(driver);
        }
    }
    node_checks.extend(
        drivers
            .into_iter()
            .map(|driver| NodeCheck::CsiDriver(driver.into())),
    );

    let resources = expected_resources(context);
    let dra_drivers = BTreeSet::from_iter(
        context
            .node
            .slices
            .iter()
            .flatten()
            .map(|slice| slice.spec.driver.as_str()),
    );
    let mut covered_workload_uids = Vec::new();
    for name in resources.iter().chain(&dra_drivers) {
        covered_workload_uids.extend(
            placement::select_workload(context, context.device_workloads(name))
                .map(|workload| &workload.metadata.uid),
        );
    }
    node_checks.extend(
        resources
            .iter()
            .map(|&name| NodeCheck::Resource(name.into())),
    );
    node_checks.extend(
        dra_drivers
            .iter()
            .map(|&name| NodeCheck::DraDriver(name.into())),
    );

    for workload in &context.workloads {
        let is_plugin = workload.spec.kind() != Some(PluginKind::MaybePlugin);
        let is_known = workload.csi_driver.is_some()
            || covered_workload_uids.contains(&&workload.metadata.uid);
        if is_plugin && !is_known && is_expected_on_node(context, workload) {
            node_checks.push(NodeCheck::Workload(workload.metadata.full_name()));
        }
    }
    node_checks
}

/// Whether the check is about a CSI driver that the node does not need: the driver's workload is
/// excluded from the node, the CSINode does not list it, and no pod or startup taint waits for it.
pub(crate) fn is_optional(context: &NodeContext<'_>, node_check: &NodeCheck) -> bool {
    let NodeCheck::CsiDriver(driver) = node_check else {
        return false;
    };
    let is_driver_expected = context
        .csi_driver_workloads(driver)
        .iter()
        .any(|workload| is_expected_on_node(context, workload));
    !is_driver_expected
        && context.node.listed_driver(driver).is_none()
        && !needed_drivers(context).contains(driver.as_str())
}

/// Chooses, among the workloads of a CSI driver, the one that is meant for this node.
pub(crate) fn select_csi_workload<'s, 'a>(
    context: &'s NodeContext<'a>,
    driver: &str,
) -> Option<&'s Workload<'a>> {
    placement::select_workload(context, context.csi_driver_workloads(driver))
}

/// Whether a DaemonSet should have a pod on a node.
pub(crate) fn should_run_on(daemonset: &DaemonSet, node: &Node) -> bool {
    placement::Exclusion::find(daemonset, node).is_none()
}

/// Whether the workload has a pod on the node, or should have one.
fn is_expected_on_node(context: &NodeContext<'_>, workload: &Workload<'_>) -> bool {
    workload.pod.is_some() || placement::find_exclusion(context, workload).is_none()
}

/// Returns the CSI drivers that the node's pods or its startup taints are waiting for.
fn needed_drivers<'a>(context: &NodeContext<'a>) -> BTreeSet<&'a str> {
    let mut drivers = BTreeSet::from_iter(
        taints::startup_taints(context).filter_map(|taint| taints::awaited_driver(context, taint)),
    );
    for used in context.node.volume_uses.iter().flatten() {
        match &used.source {
            Source::Csi(driver) => drivers.extend([driver.as_str()]),
            source => drivers.extend(
                source
                    .migratable_plugin()
                    .filter(|&plugin| is_migrated(context, plugin))
                    .map(InTreePlugin::driver),
            ),
        }
    }
    drivers
}

fn is_migrated(context: &NodeContext<'_>, plugin: InTreePlugin) -> bool {
    let state = context
        .installed
        .controller
        .as_ref()
        .map(|controller| controller.migration_state(plugin, context.node.known_csinode()));
    matches!(
        state,
        Ok(MigrationState::Migrated | MigrationState::DriverMissing)
    )
}

/// Returns the in-tree plugin that is migrated to `driver`, if the node's pods use that plugin.
fn in_tree_plugin_migrated_to(context: &NodeContext<'_>, driver: &str) -> Option<InTreePlugin> {
    let mut plugins = context
        .node
        .volume_uses
        .iter()
        .flatten()
        .filter_map(|used| used.source.migratable_plugin());
    plugins.find(|plugin| plugin.driver() == driver)
}

/// Returns the device resources that have capacity on the node, and those whose capacity is zero
/// although their plugin should still run there.
fn expected_resources<'a>(context: &NodeContext<'a>) -> BTreeSet<&'a str> {
    let Some(node) = context.node.known_node() else {
        return BTreeSet::new();
    };

    // A working plugin may offer several resources, and find no devices for one of them. So a
    // resource with zero capacity is checked only if its plugin has no allocatable devices at all.
    let mut working_workload_uids = BTreeSet::new();
    for resource in node.extended_resources() {
        if node.allocatable(resource) > 0 {
            working_workload_uids.extend(
                context
                    .device_workloads(resource)
                    .iter()
                    .map(|workload| &workload.metadata.uid),
            );
        }
    }
    let should_provide_devices = |workload: &&Workload<'_>| {
        is_expected_on_node(context, workload)
            && !working_workload_uids.contains(&workload.metadata.uid)
    };

    node.extended_resources()
        .filter(|resource| {
            node.capacity(resource) > 0
                || context
                    .device_workloads(resource)
                    .iter()
                    .any(should_provide_devices)
        })
        .collect()
}

/// Returns the check for the plugin that `pod` runs, if it is a plugin's pod.
pub(crate) fn select_check_for_plugin_pod(
    context: &NodeContext<'_>,
    pod: &Pod,
) -> Option<NodeCheck> {
    let workload = context.workloads.iter().find(|workload| {
        let uid = workload.pod.map(|workload_pod| &workload_pod.metadata.uid);
        uid == Some(&pod.metadata.uid) && workload.spec.kind() != Some(PluginKind::MaybePlugin)
    })?;
    if let Some(driver) = &workload.csi_driver {
        return Some(NodeCheck::CsiDriver(driver.clone()));
    }
    Some(NodeCheck::Workload(workload.metadata.full_name()))
}

fn check_unnamed_plugin(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    workload: &Workload<'_>,
    name: &str,
) -> ChainResult {
    let pod = DriverPod::check_until_running(chain, context, workload, name)?;
    let has_devices = context.node.known_node().is_some_and(|node| {
        node.extended_resources()
            .any(|resource| node.allocatable(resource) > 0)
    });
    match workload.spec.kind() {
        Some(PluginKind::Device) if !has_devices => directories::check_device_plugins(&pod)?,
        _ => directories::check_registry(&pod, true)?,
    }
    registration::check_not_refused(&pod)?;
    pod.check_not_crashing(Role::Registrar)?;
    pod.report_running(chain);

    chain.add_link(
        "registration",
        LinkState::Unknown,
        "the plugin's pod does not show a driver or resource name in its spec or its log",
    );
    let reason =
        "its pod is running, but its registration can only be checked on the node, with --image";
    chain
        .report
        .add_unconfirmed_once(UNKNOWN_TYPE, name, "", reason);
    Ok(())
}
