//! Determines which DaemonSet, and which of a node's pods, runs each plugin.
//!
//! No Kubernetes object records this. Here, a workload is a plugin's DaemonSet or its pod. A
//! workload's CSI driver name comes from the first of these sources that has one:
//!
//! 1. The registrar's log.
//! 2. A flag or an environment variable that sets the driver's name.
//! 3. `--name`, or a component of the socket's path, if it is the name of a known driver.
//! 4. A CSIDriver whose first label appears in the DaemonSet's name, as `nfs` in `csi-nfs-node`.
//! 5. The only unmatched CSIDriver, if there is also only one unmatched DaemonSet.
//!
//! A device resource or a DRA driver is matched to the workload whose settings or log contain its
//! name, or else to the workload that is named after its vendor.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use nodeplug_wire::names::check_driver_name;

use super::objects::{DaemonSet, Metadata, Pod};
use super::{Installed, Kind, Log, NodeFacts, PluginSpec, listed_drivers};

/// One node, together with the plugins that it has or should have. Most rules take this as their
/// input.
pub(crate) struct NodeContext<'a> {
    pub(crate) installed: &'a Installed,
    pub(crate) node: &'a NodeFacts,
    pub(crate) now: Timestamp,
    pub(crate) workloads: Vec<Workload<'a>>,
}

/// A plugin's DaemonSet, or its pod on the node, or both.
pub(crate) struct Workload<'a> {
    pub(crate) daemonset: Option<&'a DaemonSet>,
    pub(crate) pod: Option<&'a Pod>,
    /// The DaemonSet's metadata, or the pod's if there is no DaemonSet.
    pub(crate) metadata: &'a Metadata,
    /// The pod's spec, or the DaemonSet's template if there is no pod.
    pub(crate) spec: PluginSpec<'a>,
    pub(crate) csi_driver: Option<String>,
    logs: Vec<&'a Log>,
}

impl<'a> NodeContext<'a> {
    /// Matches workloads to CSI drivers. `wanted` lists the drivers that the examined pods need,
    /// which count as known names.
    pub(crate) fn new<'w>(
        installed: &'a Installed,
        node: &'a NodeFacts,
        now: Timestamp,
        wanted: impl IntoIterator<Item = &'w str>,
    ) -> Self {
        let mut context = Self {
            installed,
            node,
            now,
            workloads: workloads(installed, node),
        };

        let mut known: BTreeSet<String> = context
            .csi_drivers()
            .into_iter()
            .map(String::from)
            .collect();
        known.extend(wanted.into_iter().map(String::from));
        for workload in &mut context.workloads {
            workload.csi_driver = workload.find_csi_driver(&known);
        }
        context.pair_by_first_word();
        context.pair_remaining_driver();
        context
    }

    /// Returns the names of the CSIDrivers that are not matched to a workload.
    fn unserved_drivers(&self) -> Vec<&'a str> {
        let objects = self.installed.csidrivers.iter().flatten();
        objects
            .map(|object| object.metadata.name.as_str())
            .filter(|name| self.serving_csi(name).is_empty())
            .collect()
    }

    fn pair_by_first_word(&mut self) {
        let drivers = self.unserved_drivers();
        for workload in &mut self.workloads {
            let words = Vec::from_iter(workload.metadata.name.split('-'));
            let mut matching = drivers.iter().filter(|driver| {
                let first = driver.split('.').next().unwrap_or_default();
                first != "csi" && words.contains(&first)
            });
            if workload.is_unnamed_csi_driver()
                && let (Some(&driver), None) = (matching.next(), matching.next())
            {
                workload.csi_driver = Some(driver.to_owned());
            }
        }
    }

    fn pair_remaining_driver(&mut self) {
        let [driver] = self.unserved_drivers()[..] else {
            return;
        };
        let mut unnamed = self
            .workloads
            .iter_mut()
            .filter(|workload| workload.is_unnamed_csi_driver());
        if let (Some(workload), None) = (unnamed.next(), unnamed.next()) {
            workload.csi_driver = Some(driver.to_owned());
        }
    }

    pub(crate) fn has_node(&self) -> bool {
        !self.node.name.is_empty()
    }

    /// Returns every CSI driver that has a CSIDriver, a CSINode entry or a workload.
    pub(crate) fn csi_drivers(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        names.extend(
            self.installed
                .csidrivers
                .iter()
                .flatten()
                .map(|object| object.metadata.name.as_str()),
        );
        names.extend(
            listed_drivers(self.node.known_csinode())
                .iter()
                .map(|entry| entry.name.as_str()),
        );
        names.extend(
            self.workloads
                .iter()
                .filter_map(|workload| workload.csi_driver.as_deref()),
        );
        names
    }

    /// Returns the workloads that run a CSI driver. A driver may have several DaemonSets, such as
    /// one for each operating system.
    pub(crate) fn serving_csi(&self, driver: &str) -> Vec<&Workload<'a>> {
        let workloads = self.workloads.iter();
        workloads
            .filter(|workload| workload.csi_driver.as_deref() == Some(driver))
            .collect()
    }

    /// Returns the workloads that may provide the device resource or DRA driver `name`.
    pub(crate) fn serving(&self, name: &str) -> Vec<&Workload<'a>> {
        let is_resource = name.contains('/');
        let mut candidates =
            Vec::from_iter(
                self.workloads
                    .iter()
                    .filter(|workload| match workload.spec.kind() {
                        Some(Kind::Device) => is_resource || workload.spec.registry().is_some(),
                        Some(Kind::SelfRegistering | Kind::Unclear) => true,
                        Some(Kind::Csi) | None => false,
                    }),
            );
        if candidates.iter().any(|workload| workload.mentions(name)) {
            candidates.retain(|workload| workload.mentions(name));
            return candidates;
        }

        // A workload that mentions another of the node's resources or DRA drivers belongs to that
        // other resource or driver.
        let mut others = Vec::from_iter(
            self.node
                .slices
                .iter()
                .flatten()
                .map(|slice| slice.spec.driver.as_str()),
        );
        others.extend(
            self.node
                .object()
                .into_iter()
                .flat_map(|node| node.extended_resources()),
        );
        candidates.retain(|workload| {
            let is_of_its_type =
                is_resource != (workload.spec.kind() == Some(Kind::SelfRegistering));
            let belongs_to_other = workload.csi_driver.is_some()
                || others.iter().any(|other| workload.mentions(other));
            is_of_its_type && !belongs_to_other && workload.is_named_after(name)
        });
        candidates
    }
}

fn workloads<'a>(installed: &'a Installed, node: &'a NodeFacts) -> Vec<Workload<'a>> {
    let mut pods = Vec::from_iter(node.plugin_pods());
    // During an update a DaemonSet can have two pods on the node. Sort the pods so that the one
    // that will remain comes first.
    pods.sort_by_key(|pod| {
        (
            pod.is_being_deleted() || pod.has_terminated(),
            std::cmp::Reverse(pod.metadata.creation_timestamp),
        )
    });

    let mut workloads = Vec::new();
    for daemonset in installed.daemonsets.iter().flatten() {
        let pod = pods
            .iter()
            .copied()
            .find(|pod| pod.is_owned_by(&daemonset.metadata));
        pods.retain(|pod| !pod.is_owned_by(&daemonset.metadata));
        let spec = pod.map_or(daemonset.template(), |pod| &pod.spec);
        workloads.push(Workload::new(
            Some(daemonset),
            pod,
            &daemonset.metadata,
            PluginSpec(spec),
            node,
        ));
    }
    for pod in pods
        .into_iter()
        .filter(|pod| !pod.has_terminated() && !pod.is_being_deleted())
    {
        workloads.push(Workload::new(
            None,
            Some(pod),
            &pod.metadata,
            PluginSpec(&pod.spec),
            node,
        ));
    }
    workloads
}

impl<'a> Workload<'a> {
    fn new(
        daemonset: Option<&'a DaemonSet>,
        pod: Option<&'a Pod>,
        metadata: &'a Metadata,
        spec: PluginSpec<'a>,
        node: &'a NodeFacts,
    ) -> Self {
        let log_of = |name: &str| node.log_of(pod?, name)?.as_ref().ok();
        // If the pod has a registrar, only the registrar's log is relevant.
        let logs = match spec.registrar() {
            Some(registrar) => Vec::from_iter(log_of(&registrar.name)),
            None => spec
                .0
                .containers
                .iter()
                .filter_map(|container| log_of(&container.name))
                .collect(),
        };
        Self {
            daemonset,
            pod,
            metadata,
            spec,
            csi_driver: None,
            logs,
        }
    }

    /// Returns the log that reports the plugin's registration, or else the first log.
    pub(crate) fn log(&self) -> Option<&'a Log> {
        let with_state = self
            .logs
            .iter()
            .find(|log| log.registration_state().is_some());
        with_state.or(self.logs.first()).copied()
    }

    pub(crate) fn is_unnamed_csi_driver(&self) -> bool {
        let system = self.spec.0.node_selector.get("kubernetes.io/os");
        let is_for_others = self.pod.is_none() && system.is_some_and(|name| name == "windows");
        self.spec.kind() == Some(Kind::Csi) && self.csi_driver.is_none() && !is_for_others
    }

    fn find_csi_driver(&self, known: &BTreeSet<String>) -> Option<String> {
        if self.spec.kind() != Some(Kind::Csi) {
            // A driver may serve its own registration socket.
            let is_its_own =
                |name: &&String| self.spec.registry().is_some() && self.is_set_up_with(name);
            return known.iter().find(is_its_own).cloned();
        }

        let logged = self.log().and_then(Log::driver_name).map(String::from);
        let mut stated = logged.into_iter().chain(self.spec.stated_name());
        let mut possible = self.spec.possible_names().into_iter();
        stated
            .find(|name| check_driver_name(name).is_ok())
            .or_else(|| possible.find(|name| known.contains(name)))
    }

    fn is_set_up_with(&self, name: &str) -> bool {
        self.spec
            .settings()
            .iter()
            .any(|setting| has_name(setting, name))
    }

    fn mentions(&self, name: &str) -> bool {
        self.is_set_up_with(name) || self.logs.iter().any(|log| has_name(log.text(), name))
    }

    /// Whether the workload appears to be named after `name`. That is so if its name or an image
    /// contains the vendor, as `nvidia-device-plugin` does for `nvidia.com/gpu`, or if its name or
    /// settings contain the part of the resource name after the slash.
    fn is_named_after(&self, name: &str) -> bool {
        let (domain, resource) = name.split_once('/').unwrap_or((name, ""));
        let vendor = domain.rsplit('.').nth(1).unwrap_or(domain);

        let images = self
            .spec
            .0
            .containers
            .iter()
            .map(|container| container.image.as_str());
        let titles = images.chain([self.metadata.name.as_str()]);
        let mut words = titles.flat_map(|title| title.split(|c: char| !c.is_ascii_alphanumeric()));
        // Also match the vendor and the resource written as one word, such as `amdgpu`.
        let is_in_title = words.any(|word| {
            word.strip_prefix(vendor)
                .is_some_and(|rest| rest.is_empty() || rest == resource)
        });
        let is_in_name =
            !resource.is_empty() && self.metadata.name.split('-').any(|word| word == resource);
        is_in_title
            || is_in_name
            || (!resource.is_empty() && self.is_set_up_with(&format!("name:{resource}")))
    }
}

/// Whether `text` contains `name` as a whole name, and not just as part of a longer one.
pub(crate) fn has_name(text: &str, name: &str) -> bool {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    text.match_indices(name).any(|(start, _)| {
        let after = &text[start + name.len()..];
        let ends_there = !after.starts_with(is_in_name)
            || ["-reg.sock", ".sock", ". "]
                .iter()
                .any(|end| after.starts_with(end));
        ends_there && !text[..start].ends_with(is_in_name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_longer_name_does_not_match() {
        assert!(has_name("--name=a.com", "a.com"));
        assert!(has_name("/registry/a.com-reg.sock", "a.com"));
        assert!(!has_name("--name=csi.a.com", "a.com"));
        assert!(!has_name("--name=a.com.au", "a.com"));
    }
}
