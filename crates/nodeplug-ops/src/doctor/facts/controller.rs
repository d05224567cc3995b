//! A driver's controller: the pods that provision, attach and resize its volumes.
//!
//! No Kubernetes object records which workload that is. A workload is a candidate if one of its
//! containers is named like a provisioner, an attacher or a resizer. Of those, the one whose settings
//! contain the driver's name is chosen, or else the one whose name and images share the most words
//! with the driver's name.

use std::collections::HashMap;
use std::sync::Arc;

use super::objects::{Container, Event, OwnerKind, Pod, PodOwner, PodSpec};
use super::{Log, PluginSpec, ReadFailure, contains_whole_name};

/// The words of a driver's name that do not tell one driver from another.
const COMMON_WORDS: [&str; 14] = [
    "com",
    "io",
    "org",
    "net",
    "dev",
    "k8s",
    "kubernetes",
    "sigs",
    "csi",
    "driver",
    "storage",
    "provisioner",
    "cluster",
    "example",
];

/// The part of a controller that a stage waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sidecar {
    Provisioner,
    Attacher,
    Resizer,
}

#[derive(Clone)]
pub(crate) enum ControllerFacts {
    /// Nothing is waiting for the controller.
    NotRead,
    Unreadable(ReadFailure),
    NotFound,
    Found(Arc<DriverController>),
}

pub(crate) struct DriverController {
    pub(crate) kind: OwnerKind,
    pub(crate) object: PodOwner,
    /// Whether its settings contain the driver's name. Otherwise it is only named like the driver.
    pub(crate) names_driver: bool,
    pub(crate) pods: Vec<Pod>,
    /// The events of the first pod, or of the workload itself if it has no pod.
    pub(crate) events: Vec<Event>,
    /// The logs of the first pod, by container name.
    pub(crate) logs: HashMap<String, Log>,
}

impl Sidecar {
    const ALL: [Self; 3] = [Self::Provisioner, Self::Attacher, Self::Resizer];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Provisioner => "provisioner",
            Self::Attacher => "attacher",
            Self::Resizer => "resizer",
        }
    }

    pub(crate) fn find_in(self, spec: &PodSpec) -> Option<&Container> {
        let is_named = |text: &String| text.contains(self.name());
        let containers = || spec.containers.iter();
        containers()
            .find(|it| is_named(&it.name))
            .or_else(|| containers().find(|it| is_named(&it.image)))
    }

    /// Whether the container is one of the three sidecars.
    pub(crate) fn is_any(spec: &PodSpec, container: &Container) -> bool {
        Self::ALL
            .iter()
            .any(|sidecar| sidecar.find_in(spec) == Some(container))
    }
}

/// Whether a pod with this spec may be a driver's controller.
pub(crate) fn may_be_controller(spec: &PodSpec) -> bool {
    Sidecar::ALL
        .iter()
        .any(|sidecar| sidecar.find_in(spec).is_some())
}

/// Whether the workload's arguments or environment contain the driver's name.
pub(crate) fn names_driver(workload: &PodOwner, driver: &str) -> bool {
    let settings = PluginSpec(workload.template()).settings();
    settings
        .iter()
        .any(|setting| contains_whole_name(setting, driver))
}

/// Chooses the workload that runs `sidecar` for `driver`. A workload that names one of the
/// `other_drivers` belongs to that driver.
pub(crate) fn select_controller<'w>(
    candidates: &'w [(OwnerKind, PodOwner)],
    driver: &str,
    other_drivers: &[&str],
    sidecar: Sidecar,
) -> Option<&'w (OwnerKind, PodOwner)> {
    let words = distinctive_words(driver);
    let score = |workload: &PodOwner| {
        if names_driver(workload, driver) {
            return usize::MAX;
        }
        if other_drivers
            .iter()
            .any(|other| *other != driver && names_driver(workload, other))
        {
            return 0;
        }
        let images = workload
            .template()
            .containers
            .iter()
            .map(|it| it.image.as_str());
        let text = workload.metadata.full_name() + " " + &Vec::from_iter(images).join(" ");
        let shared = words.iter().filter(|word| text.contains(**word)).count();
        // A shared word may be only the vendor, as `aws` is in the names of both EBS and EFS.
        let mut first_words = other_drivers
            .iter()
            .filter_map(|other| distinctive_words(other).into_iter().next());
        let is_named_after_other =
            first_words.any(|word| !words.contains(&word) && workload.metadata.name.contains(word));
        let is_named_after_driver = words
            .first()
            .is_some_and(|word| workload.metadata.name.contains(word));
        if is_named_after_driver || (shared * 2 >= words.len() && !is_named_after_other) {
            shared
        } else {
            0
        }
    };
    let matching = candidates
        .iter()
        .filter(|(_, workload)| score(workload) > 0);
    // Some drivers have a separate workload for each sidecar.
    matching.max_by_key(|(_, workload)| {
        (
            score(workload),
            sidecar.find_in(workload.template()).is_some(),
        )
    })
}

fn distinctive_words(driver: &str) -> Vec<&str> {
    let words = driver.split(['.', '/', '-']);
    words
        .filter(|word| word.len() > 2 && !COMMON_WORDS.contains(word))
        .collect()
}
