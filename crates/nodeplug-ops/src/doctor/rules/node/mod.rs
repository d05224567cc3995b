//! Runs all the chains of one node: one for each plugin that the node has, should have, or that its
//! pods need.

pub(super) mod file_system;
pub(super) mod host;
mod inotify;
mod kubelet;
pub(super) mod readiness;
pub(super) mod taints;

use std::collections::BTreeSet;
use std::fmt;

use nodeplug_kube::migration::{InTreePlugin, MigrationState};

use super::chain::{Chain, Outcome, follow};
use super::device::{self, dra};
use super::plugin::driver_pod::DriverPod;
use super::plugin::{csi, directories, placement, registration};
use super::pod;
use super::volume::in_tree;
use crate::doctor::facts::objects::{DaemonSet, Node, Pod};
use crate::doctor::facts::{Kind, NodeContext, PodFacts, Role, Workload};
use crate::doctor::report::{LinkState, Report, UNKNOWN_TYPE};
use crate::survey::Source;

/// One check of a node, which produces one chain.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeCheck {
    Readiness,
    /// A startup taint, identified by its key.
    StartUpTaint(String),
    CsiDriver(String),
    Resource(String),
    DraDriver(String),
    /// A plugin whose name is unknown, identified by the `namespace/name` of its DaemonSet or pod.
    Workload(String),
}

impl fmt::Display for NodeCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Readiness | Self::StartUpTaint(_) => f.write_str("node"),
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
        follow(report, self, |chain| match self {
            Self::Readiness => readiness::check(chain, context),
            Self::StartUpTaint(key) => {
                match taints::for_start_up(context).find(|taint| taint.key == *key) {
                    Some(taint) => taints::report(context, taint),
                    None => Ok(()),
                }
            }
            Self::CsiDriver(driver) => {
                csi::check_installed(chain, context, driver, migrated_to(context, driver))?;
                csi::follow(chain, context, driver).map(drop)
            }
            Self::Resource(resource) => device::follow(chain, context, resource).map(drop),
            Self::DraDriver(driver) => dra::follow_driver(chain, context, driver, false).map(drop),
            Self::Workload(name) => match context
                .workloads
                .iter()
                .find(|pod| pod.metadata.full_name() == *name)
            {
                Some(workload) => follow_unnamed(chain, context, workload, name),
                None => Ok(()),
            },
        })
    }
}

/// Runs every check of the node. `waiting` lists the pods on the node that have not started.
pub(crate) fn check(context: &NodeContext<'_>, waiting: &[PodFacts], report: &mut Report) {
    if NodeCheck::Readiness.run(context, report) {
        return;
    }
    follow(report, NodeCheck::Readiness, |chain| {
        let node = context.node;
        chain.require("plugins", &context.installed.daemonsets)?;
        chain.require("plugins", &node.pods)?;
        chain.require("plugins", &node.csinode)?;
        chain.require("plugins", &node.uses)?;
        chain.optional(&node.slices);
        Ok(())
    });

    for node_check in node_checks(context) {
        if is_optional(context, &node_check) {
            let mut part = Report::default();
            node_check.run(context, &mut part);
            part.lower_to_warnings();
            report.merge(part);
        } else {
            node_check.run(context, report);
        }
    }
    if let Ok(controller) = &context.installed.controller {
        in_tree::check_drained(context.node, controller, report);
        in_tree::check_removed(context.node, controller, report);
    }

    for facts in waiting {
        let mut part = Report::default();
        pod::check_waiting(context, facts, &mut part);
        report.merge_failures(&format!("pod {}", facts.pod.metadata.full_name()), part);
    }
}

/// Returns the checks that apply to a Ready node.
pub(crate) fn node_checks(context: &NodeContext<'_>) -> Vec<NodeCheck> {
    let mut node_checks = Vec::from_iter(
        taints::for_start_up(context).map(|taint| NodeCheck::StartUpTaint(taint.key.clone())),
    );

    let mut drivers = needed_drivers(context);
    for driver in context.csi_drivers() {
        let workload = nearest_csi(context, driver);
        let is_meant_for_node = workload.is_some_and(|workload| {
            workload.pod.is_some()
                || !placement::obstacle(context, workload)
                    .is_some_and(|obstacle| obstacle.is_usual())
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

    let resources = resources(context);
    let dra_drivers = BTreeSet::from_iter(
        context
            .node
            .slices
            .iter()
            .flatten()
            .map(|slice| slice.spec.driver.as_str()),
    );
    let mut accounted_for = Vec::new();
    for name in resources.iter().chain(&dra_drivers) {
        accounted_for.extend(
            placement::nearest(context, context.serving(name))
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
        let is_plugin = workload.spec.kind() != Some(Kind::Unclear);
        let is_known =
            workload.csi_driver.is_some() || accounted_for.contains(&&workload.metadata.uid);
        if is_plugin && !is_known && is_on_node(context, workload) {
            node_checks.push(NodeCheck::Workload(workload.metadata.full_name()));
        }
    }
    node_checks
}

/// Whether the check is about a driver that is excluded from the node, and that nothing on the node
/// needs.
pub(crate) fn is_optional(context: &NodeContext<'_>, node_check: &NodeCheck) -> bool {
    let NodeCheck::CsiDriver(driver) = node_check else {
        return false;
    };
    let is_on_node = context
        .serving_csi(driver)
        .iter()
        .any(|workload| is_on_node(context, workload));
    !is_on_node
        && context.node.listed_driver(driver).is_none()
        && !needed_drivers(context).contains(driver.as_str())
}

/// Returns the workload of a CSI driver that is meant for this node.
pub(crate) fn nearest_csi<'s, 'a>(
    context: &'s NodeContext<'a>,
    driver: &str,
) -> Option<&'s Workload<'a>> {
    placement::nearest(context, context.serving_csi(driver))
}

/// Whether a DaemonSet should have a pod on a node.
pub(crate) fn fits(daemonset: &DaemonSet, node: &Node) -> bool {
    placement::Obstacle::to(daemonset, node).is_none()
}

/// Whether the workload has a pod on the node, or should have one.
fn is_on_node(context: &NodeContext<'_>, workload: &Workload<'_>) -> bool {
    workload.pod.is_some() || placement::obstacle(context, workload).is_none()
}

/// Returns the CSI drivers that the node's pods or its startup taints are waiting for.
fn needed_drivers<'a>(context: &NodeContext<'a>) -> BTreeSet<&'a str> {
    let mut drivers = BTreeSet::from_iter(
        taints::for_start_up(context).filter_map(|taint| taints::awaited_driver(context, taint)),
    );
    for used in context.node.uses.iter().flatten() {
        match &used.source {
            Source::Csi(driver) => drivers.extend([driver.as_str()]),
            source => drivers.extend(
                source
                    .plugin()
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
fn migrated_to(context: &NodeContext<'_>, driver: &str) -> Option<InTreePlugin> {
    let mut plugins = context
        .node
        .uses
        .iter()
        .flatten()
        .filter_map(|used| used.source.plugin());
    plugins.find(|plugin| plugin.driver() == driver)
}

/// Returns the device resources that have capacity on the node, and those whose capacity is zero
/// although their plugin should still run there.
fn resources<'a>(context: &NodeContext<'a>) -> BTreeSet<&'a str> {
    let Some(node) = context.node.object() else {
        return BTreeSet::new();
    };

    // A plugin may offer several resources, and find no devices for one of them.
    let mut working = BTreeSet::new();
    for resource in node.extended_resources() {
        if node.allocatable(resource) > 0 {
            working.extend(
                context
                    .serving(resource)
                    .iter()
                    .map(|pod| &pod.metadata.uid),
            );
        }
    }
    let is_missed = |workload: &&Workload<'_>| {
        is_on_node(context, workload) && !working.contains(&workload.metadata.uid)
    };

    node.extended_resources()
        .filter(|resource| {
            node.capacity(resource) > 0 || context.serving(resource).iter().any(is_missed)
        })
        .collect()
}

/// Returns the check for the plugin that `pod` runs, if it is a plugin's pod.
pub(crate) fn check_for_plugin_pod(context: &NodeContext<'_>, pod: &Pod) -> Option<NodeCheck> {
    let workload = context.workloads.iter().find(|workload| {
        let uid = workload.pod.map(|own| &own.metadata.uid);
        uid == Some(&pod.metadata.uid) && workload.spec.kind() != Some(Kind::Unclear)
    })?;
    if let Some(driver) = &workload.csi_driver {
        return Some(NodeCheck::CsiDriver(driver.clone()));
    }
    Some(NodeCheck::Workload(workload.metadata.full_name()))
}

fn follow_unnamed(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    workload: &Workload<'_>,
    name: &str,
) -> Outcome {
    let pod = DriverPod::follow(chain, context, workload, name)?;
    let has_devices = context.node.object().is_some_and(|node| {
        node.extended_resources()
            .any(|resource| node.allocatable(resource) > 0)
    });
    match workload.spec.kind() {
        Some(Kind::Device) if !has_devices => directories::check_device_plugins(&pod)?,
        _ => directories::check_registry(&pod, true)?,
    }
    registration::check_not_refused(&pod)?;
    pod.check_not_crashing(Role::Registrar)?;
    pod.report_running(chain);

    chain.add(
        "registration",
        LinkState::Unknown,
        "its spec and its log do not show its driver or resource name",
    );
    let reason =
        "its pod is running, but its registration can only be checked on the node, with --image";
    chain
        .report
        .add_unconfirmed_once(UNKNOWN_TYPE, name, "", reason);
    Ok(())
}
