//! Groups a cluster's nodes by their problem, using the same checks as `--node`.
//!
//! Reading the pods, logs and events of every node would be too expensive. So the collector first
//! asks for the [suspect DaemonSets](ClusterAnalysis::suspect_daemonsets) and lists their pods. It
//! then asks for a few [sampled nodes](ClusterAnalysis::sampled_nodes) from each group, and reads
//! their logs and events.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use crate::doctor::facts::objects::{Node, Taint};
use crate::doctor::facts::{InstalledPlugins, NodeContext, NodeFacts, Workload, listed_drivers};
use crate::doctor::report::{Finding, Report, Severity};
use crate::doctor::rules::node::{self, NodeCheck};

/// The maximum number of nodes whose logs and events are read, for each group and in total.
const MAX_SAMPLES_PER_GROUP: usize = 3;
const MAX_SAMPLES: usize = 30;

/// The drivers that the report lists as missing, by node name.
type MissingDrivers = HashMap<String, Vec<String>>;
/// The nodes that fail the same check for the same reason.
type Groups = BTreeMap<(NodeCheck, String), Group>;

struct Group {
    /// The finding of the group's first node.
    finding: Finding,
    /// Indices into the list of the cluster's nodes.
    nodes: Vec<usize>,
}

/// The data that the checks of all nodes share.
pub(crate) struct ClusterAnalysis<'a> {
    installed: &'a InstalledPlugins,
    nodes: &'a [NodeFacts],
    now: Timestamp,
    /// The findings about single nodes, such as a missing driver. A group's finding is reported as
    /// the cause of the symptoms that it explains.
    symptoms: Report,
    known_drivers: BTreeSet<String>,
    missing_drivers: MissingDrivers,
}

impl Group {
    fn samples(&self) -> &[usize] {
        &self.nodes[..self.nodes.len().min(MAX_SAMPLES_PER_GROUP)]
    }
}

fn add_to_group(groups: &mut Groups, node_check: NodeCheck, finding: Finding, nodes: &[usize]) {
    let group = groups
        .entry((node_check, finding.full_group_key()))
        .or_insert(Group {
            finding,
            nodes: Vec::new(),
        });
    group.nodes.extend(nodes);
}

impl<'a> ClusterAnalysis<'a> {
    pub(crate) fn new(
        installed: &'a InstalledPlugins,
        nodes: &'a [NodeFacts],
        now: Timestamp,
    ) -> Self {
        let symptoms = super::find_missing_drivers(nodes, installed);
        let mut missing_drivers = MissingDrivers::new();
        for finding in symptoms
            .findings
            .iter()
            .filter(|finding| finding.is_missing_driver())
        {
            missing_drivers
                .entry(finding.subject.clone())
                .or_default()
                .extend(finding.plugin.clone());
        }

        let entries = nodes
            .iter()
            .flat_map(|node| listed_drivers(node.known_csinode()));
        let known: BTreeSet<&String> = entries
            .map(|entry| &entry.name)
            .chain(missing_drivers.values().flatten())
            .collect();
        Self {
            installed,
            nodes,
            now,
            symptoms,
            known_drivers: known.into_iter().cloned().collect(),
            missing_drivers,
        }
    }

    /// Returns the UIDs of the DaemonSets that are not fully ready, or whose plugin is missing on
    /// some node.
    pub(crate) fn suspect_daemonsets(&self) -> HashSet<String> {
        let empty_node = NodeFacts::empty("");
        let mut suspects = HashSet::new();
        for workload in &self.context(&empty_node).workloads {
            let lacks_plugin = |node| self.is_missing_plugin(node, workload);
            if workload
                .daemonset
                .is_some_and(|daemonset| !daemonset.is_ready())
                || self.nodes.iter().any(lacks_plugin)
            {
                suspects.insert(workload.metadata.uid.clone());
            }
        }
        suspects
    }

    /// Returns the indices of the nodes whose logs and events should be read. `listed_daemonsets`
    /// contains the UIDs of the DaemonSets whose pods were listed.
    pub(crate) fn sampled_nodes(&self, listed_daemonsets: &HashSet<String>) -> HashSet<usize> {
        let groups = self.group_nodes(listed_daemonsets);
        let samples = groups.values().flat_map(Group::samples);
        samples.copied().take(MAX_SAMPLES).collect()
    }

    /// Reports each node that is missing a driver, and each cause with the nodes that it affects.
    pub(crate) fn check(self, listed_daemonsets: &HashSet<String>, report: &mut Report) {
        let installed = self.installed;
        let failures = [
            installed.daemonsets.as_ref().err(),
            installed.csidrivers.as_ref().err(),
        ];
        for failure in failures.into_iter().flatten() {
            report.skip(&failure.what, &failure.reason);
        }

        let mut refined = Groups::new();
        for ((node_check, _), group) in self.group_nodes(listed_daemonsets) {
            self.refine_group(&node_check, group, &mut refined);
        }
        self.report_groups(refined, report);
    }

    /// Groups the nodes by the checks that they fail. Logs and events are ignored here, because
    /// only the sampled nodes have them.
    fn group_nodes(&self, listed_daemonsets: &HashSet<String>) -> Groups {
        let empty_node = NodeFacts::empty("");
        let workloads = self.context(&empty_node).workloads;

        let mut groups = Groups::new();
        for (index, facts) in self.nodes.iter().enumerate() {
            let lacks_plugin = |workload| self.is_missing_plugin(facts, workload);
            if looks_unhealthy(facts) || workloads.iter().any(lacks_plugin) {
                for (node_check, finding) in
                    self.failed_checks(&facts.without_details(), listed_daemonsets)
                {
                    add_to_group(&mut groups, node_check, finding, &[index]);
                }
            }
        }
        groups
    }

    fn context<'s>(&'s self, node: &'s NodeFacts) -> NodeContext<'s> {
        NodeContext::new(
            self.installed,
            node,
            self.now,
            self.known_drivers.iter().map(String::as_str),
        )
    }

    fn is_reported_missing(&self, node: &NodeFacts, driver: &str) -> bool {
        self.missing_drivers
            .get(&node.name)
            .is_some_and(|drivers| drivers.iter().any(|name| name == driver))
    }

    /// Whether the node is missing the driver or the devices that this DaemonSet should provide.
    fn is_missing_plugin(&self, facts: &NodeFacts, workload: &Workload<'_>) -> bool {
        let (Some(node), Some(daemonset)) = (facts.known_node(), workload.daemonset) else {
            return false;
        };
        match &workload.csi_driver {
            Some(driver) if facts.listed_driver(driver).is_none() => {
                let awaits_driver = |taint: &Taint| taint.awaited_driver() == Some(driver);
                self.is_reported_missing(facts, driver)
                    || node::should_run_on(daemonset, node)
                    || node.spec.taints.iter().any(awaits_driver)
            }
            Some(_) => false,
            None => has_unavailable_resource(node),
        }
    }

    /// Returns the checks that this node fails, each with its finding.
    fn failed_checks(
        &self,
        facts: &NodeFacts,
        listed_daemonsets: &HashSet<String>,
    ) -> Vec<(NodeCheck, Finding)> {
        let context = self.context(facts);
        if let Some(finding) = run_for_first_error(&NodeCheck::Readiness, &context) {
            return vec![(NodeCheck::Readiness, finding)];
        }

        let mut failed_checks = Vec::new();
        for node_check in node::applicable_checks(&context) {
            if self.were_pods_listed(&node_check, &context, listed_daemonsets)
                && let Some(finding) = run_for_first_error(&node_check, &context)
            {
                failed_checks.push((node_check, finding));
            }
        }
        failed_checks
    }

    /// Whether the pods that this check needs were listed. Without the list, a DaemonSet would
    /// appear to have no pods.
    fn were_pods_listed(
        &self,
        node_check: &NodeCheck,
        context: &NodeContext<'_>,
        listed_daemonsets: &HashSet<String>,
    ) -> bool {
        let is_listed =
            |workload: &Workload<'_>| listed_daemonsets.contains(&workload.metadata.uid);
        match node_check {
            NodeCheck::CsiDriver(driver) => {
                let is_relevant = self.is_reported_missing(context.node, driver)
                    || !node::is_optional(context, node_check);
                is_relevant && node::select_csi_workload(context, driver).is_some_and(is_listed)
            }
            NodeCheck::Resource(resource) => context
                .device_workloads(resource)
                .into_iter()
                .all(is_listed),
            NodeCheck::Workload(name) => context
                .workloads
                .iter()
                .any(|workload| workload.metadata.full_name() == *name && is_listed(workload)),
            _ => true,
        }
    }

    /// Repeats the check on the sampled nodes, this time with their logs and events, and regroups
    /// the nodes into `refined`. If all samples have the same cause, the unsampled nodes are
    /// assumed to have that cause too.
    fn refine_group(&self, node_check: &NodeCheck, group: Group, refined: &mut Groups) {
        let nodes = self.nodes;
        let samples = group.samples();
        let sample_findings = samples.iter().map(|&index| {
            run_for_first_error(node_check, &self.context(&nodes[index]))
                .unwrap_or_else(|| group.finding.clone())
        });
        let sample_findings = Vec::from_iter(sample_findings);
        let samples_agree = sample_findings
            .windows(2)
            .all(|pair| pair[0].full_group_key() == pair[1].full_group_key());

        let unsampled = &group.nodes[samples.len()..];
        let unsampled_finding = match (sample_findings.first(), unsampled.first()) {
            (Some(first), Some(_)) if samples_agree => Some(first.clone()),
            (_, Some(&index)) => run_for_first_error(node_check, &self.context(&nodes[index])),
            (_, None) => None,
        };
        for (&index, finding) in samples.iter().zip(sample_findings) {
            add_to_group(refined, node_check.clone(), finding, &[index]);
        }
        if let Some(finding) = unsampled_finding {
            add_to_group(refined, node_check.clone(), finding, unsampled);
        }
    }

    fn report_groups(mut self, groups: Groups, report: &mut Report) {
        let nodes = self.nodes;
        let mut causes = HashMap::new();
        for (
            (node_check, _),
            Group {
                mut finding,
                nodes: indices,
            },
        ) in groups
        {
            let mut is_needed = false;
            for facts in indices.iter().map(|&index| &nodes[index]) {
                let mut explained_drivers =
                    Vec::from_iter(self.missing_drivers.get(&facts.name).into_iter().flatten());
                match &node_check {
                    NodeCheck::Readiness => {}
                    NodeCheck::CsiDriver(driver) => {
                        explained_drivers.retain(|name| *name == driver);
                        is_needed |= facts.needs_driver(driver);
                    }
                    _ => explained_drivers.clear(),
                }
                for driver in explained_drivers {
                    is_needed |= facts.needs_driver(driver);
                    causes.insert((facts.name.clone(), driver.clone()), finding.code);
                }
            }

            // A large cluster always has some node with a problem. So the group's finding stays an
            // error only if a pod on one of its nodes needs a CSI driver that the problem affects.
            if !is_needed {
                finding.severity = Severity::Warning;
            }
            report.add(finding.with_nodes(indices.iter().map(|&index| &nodes[index].name)));
        }

        for finding in &mut self.symptoms.findings {
            if let Some(driver) = finding.plugin.clone()
                && finding.is_missing_driver()
            {
                finding.cause = causes.get(&(finding.subject.clone(), driver)).copied();
            }
        }
        report.merge(self.symptoms);
    }
}

fn run_for_first_error(node_check: &NodeCheck, context: &NodeContext<'_>) -> Option<Finding> {
    let mut report = Report::default();
    node_check.run(context, &mut report);
    report.into_first_error()
}

fn looks_unhealthy(facts: &NodeFacts) -> bool {
    // The collector keeps only stale Leases, so any Lease in the facts is stale.
    let has_stale_lease = matches!(facts.lease, Ok(Some(_)));
    let has_unready_pod = facts
        .pods
        .iter()
        .flatten()
        .any(|pod| pod.is_pending() || pod.container_statuses().any(|status| !status.ready));
    facts.known_node().is_some_and(|node| {
        has_stale_lease
            || has_unready_pod
            || node.is_known_not_ready()
            || has_unavailable_resource(node)
            || node.spec.taints.iter().any(Taint::is_startup_taint)
    })
}

/// Whether the node has an extended resource with no allocatable devices.
fn has_unavailable_resource(node: &Node) -> bool {
    node.extended_resources()
        .any(|resource| node.allocatable(resource) == 0)
}
