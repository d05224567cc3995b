//! All the chains of one node: those of each plugin that it has, should have, or has pods for.

use std::collections::BTreeSet;
use std::fmt;

use nodeplug_kube::migration::{InTreePlugin, Standing};
use nodeplug_kube::survey::Source;

use super::driver_pod::DriverPod;
use super::{
    Chain, Outcome, csi, device, dra, follow, paths, placement, pod, readiness, registration,
    taints,
};
use crate::doctor::checks::volumes;
use crate::doctor::facts::objects::{DaemonSet, Node, Pod};
use crate::doctor::facts::remote::{Kind, PodFacts, Role, Scene, Workload};
use crate::doctor::report::{LinkState, Report, UNKNOWN_TYPE};

/// One thing to ask of a node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Question {
    Readiness,
    /// By its key.
    StartUpTaint(String),
    CsiDriver(String),
    Resource(String),
    DraDriver(String),
    /// A plugin whose name is not known, by the `namespace/name` of its DaemonSet or its pod.
    Workload(String),
}

impl fmt::Display for Question {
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

impl Question {
    /// Follows its chain into `report`. Tells whether that is broken.
    pub(crate) fn ask(&self, scene: &Scene<'_>, report: &mut Report) -> bool {
        follow(report, self, |chain| match self {
            Self::Readiness => readiness::check(chain, scene),
            Self::StartUpTaint(key) => {
                match taints::for_start_up(scene).find(|taint| taint.key == *key) {
                    Some(taint) => taints::report(scene, taint),
                    None => Ok(()),
                }
            }
            Self::CsiDriver(driver) => {
                csi::check_installed(chain, scene, driver, migrated_to(scene, driver))?;
                csi::follow(chain, scene, driver).map(drop)
            }
            Self::Resource(resource) => device::follow(chain, scene, resource).map(drop),
            Self::DraDriver(driver) => dra::follow_driver(chain, scene, driver, false).map(drop),
            Self::Workload(name) => match scene
                .workloads
                .iter()
                .find(|one| one.metadata.full_name() == *name)
            {
                Some(workload) => follow_unnamed(chain, scene, workload, name),
                None => Ok(()),
            },
        })
    }
}

/// `waiting` has pods that have not started on the node.
pub(crate) fn check(scene: &Scene<'_>, waiting: &[PodFacts], report: &mut Report) {
    if Question::Readiness.ask(scene, report) {
        return;
    }
    follow(report, Question::Readiness, |chain| {
        let node = scene.node;
        chain.need("plugins", &scene.installed.daemonsets)?;
        chain.need("plugins", &node.pods)?;
        chain.need("plugins", &node.csinode)?;
        chain.need("plugins", &node.uses)?;
        chain.want(&node.slices);
        Ok(())
    });

    for question in questions(scene) {
        if is_optional(scene, &question) {
            let mut part = Report::empty();
            question.ask(scene, &mut part);
            part.lower_to_warnings();
            report.merge(part);
        } else {
            question.ask(scene, report);
        }
    }
    if let (Some(node), Ok(controller)) = (scene.node.object(), scene.installed.controller()) {
        volumes::check_drained(node, scene.node.known_csinode(), &controller, report);
        let uses = scene.node.uses.as_deref().unwrap_or_default();
        volumes::check_removed(node.name(), uses, &controller, report);
    }

    for facts in waiting {
        let mut part = Report::empty();
        pod::check_waiting(scene, facts, &mut part);
        report.take_faults(&format!("pod {}", facts.pod.metadata.full_name()), part);
    }
}

/// What there is to ask of a node that is ready.
pub(crate) fn questions(scene: &Scene<'_>) -> Vec<Question> {
    let mut questions = Vec::from_iter(
        taints::for_start_up(scene).map(|taint| Question::StartUpTaint(taint.key.clone())),
    );

    let mut drivers = needed_drivers(scene);
    for driver in scene.csi_drivers() {
        let workload = nearest_csi(scene, driver);
        let is_meant_for_node = workload.is_some_and(|workload| {
            workload.pod.is_some()
                || !placement::obstacle(scene, workload).is_some_and(|obstacle| obstacle.is_usual())
        });
        if is_meant_for_node || scene.node.listed_driver(driver).is_some() {
            drivers.insert(driver);
        }
    }
    questions.extend(
        drivers
            .into_iter()
            .map(|driver| Question::CsiDriver(driver.into())),
    );

    let resources = resources(scene);
    let dra_drivers = BTreeSet::from_iter(
        scene
            .node
            .slices
            .iter()
            .flatten()
            .map(|slice| slice.spec.driver.as_str()),
    );
    let mut accounted_for = Vec::new();
    for name in resources.iter().chain(&dra_drivers) {
        accounted_for.extend(
            placement::nearest(scene, scene.serving(name)).map(|workload| &workload.metadata.uid),
        );
    }
    questions.extend(
        resources
            .iter()
            .map(|&name| Question::Resource(name.into())),
    );
    questions.extend(
        dra_drivers
            .iter()
            .map(|&name| Question::DraDriver(name.into())),
    );

    for workload in &scene.workloads {
        let is_plugin = workload.spec.kind() != Some(Kind::Unclear);
        let is_known =
            workload.csi_driver.is_some() || accounted_for.contains(&&workload.metadata.uid);
        if is_plugin && !is_known && is_on_node(scene, workload) {
            questions.push(Question::Workload(workload.metadata.full_name()));
        }
    }
    questions
}

/// Whether the question is about a driver that is kept off the node, and that nothing there needs.
pub(crate) fn is_optional(scene: &Scene<'_>, question: &Question) -> bool {
    let Question::CsiDriver(driver) = question else {
        return false;
    };
    let is_on_node = scene
        .serving_csi(driver)
        .iter()
        .any(|workload| is_on_node(scene, workload));
    !is_on_node
        && scene.node.listed_driver(driver).is_none()
        && !needed_drivers(scene).contains(driver.as_str())
}

/// Of a CSI driver's workloads, the one that is meant for the node.
pub(crate) fn nearest_csi<'s, 'a>(scene: &'s Scene<'a>, driver: &str) -> Option<&'s Workload<'a>> {
    placement::nearest(scene, scene.serving_csi(driver))
}

/// Whether a DaemonSet should have a pod on a node.
pub(crate) fn fits(set: &DaemonSet, node: &Node) -> bool {
    placement::Obstacle::to(set, node).is_none()
}

/// Whether it has a pod on the node, or should have.
fn is_on_node(scene: &Scene<'_>, workload: &Workload<'_>) -> bool {
    workload.pod.is_some() || placement::obstacle(scene, workload).is_none()
}

/// The CSI drivers that the node's pods or its start-up taints wait for.
fn needed_drivers<'a>(scene: &Scene<'a>) -> BTreeSet<&'a str> {
    let mut drivers = BTreeSet::from_iter(
        taints::for_start_up(scene).filter_map(|taint| taints::awaited_driver(scene, taint)),
    );
    for used in scene.node.uses.iter().flatten() {
        match &used.source {
            Source::Csi(driver) => drivers.extend([driver.as_str()]),
            source => drivers.extend(
                source
                    .plugin()
                    .filter(|&plugin| is_migrated(scene, plugin))
                    .map(InTreePlugin::driver),
            ),
        }
    }
    drivers
}

fn is_migrated(scene: &Scene<'_>, plugin: InTreePlugin) -> bool {
    let standing = scene
        .installed
        .controller()
        .map(|controller| controller.standing(plugin, scene.node.known_csinode()));
    matches!(standing, Ok(Standing::Migrated | Standing::DriverMissing))
}

/// The in-tree plugin through which the node's pods need `driver`, if they do so.
fn migrated_to(scene: &Scene<'_>, driver: &str) -> Option<InTreePlugin> {
    let mut plugins = scene
        .node
        .uses
        .iter()
        .flatten()
        .filter_map(|used| used.source.plugin());
    plugins.find(|plugin| plugin.driver() == driver)
}

/// The resources that the node has, or has had from a plugin that is still meant to run there.
fn resources<'a>(scene: &Scene<'a>) -> BTreeSet<&'a str> {
    let Some(node) = scene.node.object() else {
        return BTreeSet::new();
    };

    // A plugin may offer several resources, and find no devices for one of them.
    let mut working = BTreeSet::new();
    for resource in node.extended_resources() {
        if node.allocatable(resource) > 0 {
            working.extend(scene.serving(resource).iter().map(|one| &one.metadata.uid));
        }
    }
    let is_missed = |workload: &&Workload<'_>| {
        is_on_node(scene, workload) && !working.contains(&workload.metadata.uid)
    };

    node.extended_resources()
        .filter(|resource| {
            node.capacity(resource) > 0 || scene.serving(resource).iter().any(is_missed)
        })
        .collect()
}

/// What to ask about a pod that is itself a plugin's.
pub(super) fn question_about(scene: &Scene<'_>, pod: &Pod) -> Option<Question> {
    let workload = scene.workloads.iter().find(|workload| {
        let uid = workload.pod.map(|own| &own.metadata.uid);
        uid == Some(&pod.metadata.uid) && workload.spec.kind() != Some(Kind::Unclear)
    })?;
    if let Some(driver) = &workload.csi_driver {
        return Some(Question::CsiDriver(driver.clone()));
    }
    Some(Question::Workload(workload.metadata.full_name()))
}

fn follow_unnamed(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    workload: &Workload<'_>,
    name: &str,
) -> Outcome {
    let pod = DriverPod::follow(chain, scene, workload, name)?;
    let has_devices = scene.node.object().is_some_and(|node| {
        node.extended_resources()
            .any(|resource| node.allocatable(resource) > 0)
    });
    match workload.spec.kind() {
        Some(Kind::Device) if !has_devices => paths::check_device_plugins(&pod)?,
        _ => paths::check_registry(&pod, true)?,
    }
    registration::check_not_refused(&pod)?;
    pod.check_stays_up(Role::Registrar)?;
    pod.runs(chain);

    chain.add(
        "registration",
        LinkState::Unknown,
        "its manifest and its log do not say what it serves",
    );
    let reason = "its pod runs, but its registration can be seen only on the node, with --image";
    chain
        .report
        .add_unconfirmed_once(UNKNOWN_TYPE, name, "", reason);
    Ok(())
}
