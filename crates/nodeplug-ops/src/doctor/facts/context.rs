//! Determines which DaemonSet, and which of a node's pods, runs each plugin.
//!
//! No Kubernetes object records this. Here, a workload is a plugin's DaemonSet or its pod. A
//! workload's CSI driver name comes from the first of these sources that has one:
//!
//! 1. The registrar's log.
//! 2. A flag or an environment variable that sets the driver's name.
//! 3. `--name`, or a component of the socket's path, if it is the name of a known driver.
//! 4. A CSIDriver whose name starts with a DNS label that appears in the DaemonSet's name. For
//!    example, `nfs.csi.k8s.io` matches `csi-nfs-node`.
//! 5. The only unmatched CSIDriver, if there is also only one unmatched DaemonSet.
//!
//! A device resource or a DRA driver is matched to the workload whose settings or log contain the
//! name of that resource or driver. If there is none, it is matched to the workload that is named
//! after the vendor.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use nodeplug_wire::names::check_driver_name;

use super::objects::{DaemonSet, Metadata, Pod};
use super::{InstalledPlugins, Log, NodeFacts, PluginKind, PluginSpec, listed_drivers};

/// One node, together with the plugins that it has or should have. Most rules take this as their
/// input.
pub(crate) struct NodeContext<'a> {
    pub(crate) installed: &'a InstalledPlugins,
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
    /// Matches workloads to CSI drivers. `needed_drivers` lists the drivers that the examined pods
    /// need, which count as known names.
    pub(crate) fn new<'w>(
        installed: &'a InstalledPlugins,
        node: &'a NodeFacts,
        now: Timestamp,
        needed_drivers: impl IntoIterator<Item = &'w str>,
    ) -> Self {
        let mut context = Self {
            installed,
            node,
            now,
            workloads: find_workloads(installed, node),
        };

        let mut known: BTreeSet<String> = context
            .csi_drivers()
            .into_iter()
            .map(String::from)
            .collect();
        known.extend(needed_drivers.into_iter().map(String::from));
        for workload in &mut context.workloads {
            workload.csi_driver = workload.find_csi_driver(&known);
        }
        context.match_by_first_label();
        context.match_remaining_driver();
        context
    }

    /// Returns the names of the CSIDrivers that are not matched to a workload.
    fn unmatched_drivers(&self) -> Vec<&'a str> {
        let objects = self.installed.csidrivers.iter().flatten();
        objects
            .map(|object| object.metadata.name.as_str())
            .filter(|name| self.csi_driver_workloads(name).is_empty())
            .collect()
    }

    fn match_by_first_label(&mut self) {
        let drivers = self.unmatched_drivers();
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

    fn match_remaining_driver(&mut self) {
        let [driver] = self.unmatched_drivers()[..] else {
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
    pub(crate) fn csi_driver_workloads(&self, driver: &str) -> Vec<&Workload<'a>> {
        let workloads = self.workloads.iter();
        workloads
            .filter(|workload| workload.csi_driver.as_deref() == Some(driver))
            .collect()
    }

    /// Returns the workloads that may provide the device resource or DRA driver `name`.
    pub(crate) fn device_workloads(&self, name: &str) -> Vec<&Workload<'a>> {
        let is_resource = name.contains('/');
        let mut candidates =
            Vec::from_iter(
                self.workloads
                    .iter()
                    .filter(|workload| match workload.spec.kind() {
                        Some(PluginKind::Device) => {
                            is_resource || workload.spec.registry().is_some()
                        }
                        Some(PluginKind::SelfRegistering | PluginKind::MaybePlugin) => true,
                        Some(PluginKind::Csi) | None => false,
                    }),
            );
        if candidates.iter().any(|workload| workload.mentions(name)) {
            candidates.retain(|workload| workload.mentions(name));
            return candidates;
        }

        // No workload mentions `name`, so match by the workload's own name. Exclude a workload that
        // mentions another of the node's resources or DRA drivers, because it belongs to that other
        // resource or driver.
        let mut other_names = Vec::from_iter(
            self.node
                .slices
                .iter()
                .flatten()
                .map(|slice| slice.spec.driver.as_str()),
        );
        other_names.extend(
            self.node
                .known_node()
                .into_iter()
                .flat_map(|node| node.extended_resources()),
        );
        candidates.retain(|workload| {
            let has_matching_kind =
                is_resource != (workload.spec.kind() == Some(PluginKind::SelfRegistering));
            let belongs_to_other = workload.csi_driver.is_some()
                || other_names.iter().any(|other| workload.mentions(other));
            has_matching_kind && !belongs_to_other && workload.is_named_after(name)
        });
        candidates
    }
}

fn find_workloads<'a>(installed: &'a InstalledPlugins, node: &'a NodeFacts) -> Vec<Workload<'a>> {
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
        let container_log = |name: &str| node.container_log(pod?, name)?.as_ref().ok();
        // If the pod has a registrar, only the registrar's log is relevant.
        let logs = match spec.registrar() {
            Some(registrar) => Vec::from_iter(container_log(&registrar.name)),
            None => spec
                .0
                .containers
                .iter()
                .filter_map(|container| container_log(&container.name))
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

    /// Whether the workload runs a CSI driver whose name is unknown. A DaemonSet for Windows that
    /// has no pod on this node does not count.
    pub(crate) fn is_unnamed_csi_driver(&self) -> bool {
        let os = self.spec.0.node_selector.get("kubernetes.io/os");
        let is_for_windows_nodes = self.pod.is_none() && os.is_some_and(|name| name == "windows");
        self.spec.kind() == Some(PluginKind::Csi)
            && self.csi_driver.is_none()
            && !is_for_windows_nodes
    }

    fn find_csi_driver(&self, known: &BTreeSet<String>) -> Option<String> {
        if self.spec.kind() != Some(PluginKind::Csi) {
            // A CSI driver may have no registrar, and serve its own registration socket.
            let is_own_name =
                |name: &&String| self.spec.registry().is_some() && self.settings_mention(name);
            return known.iter().find(is_own_name).cloned();
        }

        let logged = self.log().and_then(Log::driver_name).map(String::from);
        let mut stated = logged.into_iter().chain(self.spec.configured_driver_name());
        let mut possible = self.spec.candidate_driver_names().into_iter();
        stated
            .find(|name| check_driver_name(name).is_ok())
            .or_else(|| possible.find(|name| known.contains(name)))
    }

    fn settings_mention(&self, name: &str) -> bool {
        self.spec
            .settings()
            .iter()
            .any(|setting| contains_whole_name(setting, name))
    }

    fn mentions(&self, name: &str) -> bool {
        self.settings_mention(name)
            || self
                .logs
                .iter()
                .any(|log| contains_whole_name(log.text(), name))
    }

    /// Whether the workload appears to be named after the resource or DRA driver `name`:
    ///
    /// - The workload's name or one of its images contains the vendor, as `nvidia-device-plugin`
    ///   does for `nvidia.com/gpu`.
    /// - Or the workload's name or settings contain the part of `name` after the slash.
    fn is_named_after(&self, name: &str) -> bool {
        let (domain, resource) = name.split_once('/').unwrap_or((name, ""));
        let vendor = domain.rsplit('.').nth(1).unwrap_or(domain);

        let images = self
            .spec
            .0
            .containers
            .iter()
            .map(|container| container.image.as_str());
        let names = images.chain([self.metadata.name.as_str()]);
        let mut words = names.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric()));
        // Also match the vendor and the resource written as one word, such as `amdgpu`.
        let has_vendor = words.any(|word| {
            word.strip_prefix(vendor)
                .is_some_and(|rest| rest.is_empty() || rest == resource)
        });
        let has_resource =
            !resource.is_empty() && self.metadata.name.split('-').any(|word| word == resource);
        has_vendor
            || has_resource
            || (!resource.is_empty() && self.settings_mention(&format!("name:{resource}")))
    }
}

/// Whether `text` contains `name` as a whole name, and not just as part of a longer one.
pub(crate) fn contains_whole_name(text: &str, name: &str) -> bool {
    let is_name_char = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    text.match_indices(name).any(|(start, _)| {
        let after = &text[start + name.len()..];
        let ends_at_boundary = !after.starts_with(is_name_char)
            || ["-reg.sock", ".sock", ". "]
                .iter()
                .any(|end| after.starts_with(end));
        ends_at_boundary && !text[..start].ends_with(is_name_char)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_longer_name_does_not_match() {
        assert!(contains_whole_name("--name=a.com", "a.com"));
        assert!(contains_whole_name("/registry/a.com-reg.sock", "a.com"));
        assert!(!contains_whole_name("--name=csi.a.com", "a.com"));
        assert!(!contains_whole_name("--name=a.com.au", "a.com"));
    }
}
