//! Groups a cluster's nodes by their problem, using the same checks as `--node`.
//!
//! The pods, logs and events of all nodes would be too much to read. So the collector first asks
//! for the [troubled DaemonSets](Analysis::troubled_daemonsets) and lists their pods, and then asks
//! for a few [samples](Analysis::samples) of each group and reads their logs and events.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use crate::doctor::facts::objects::{Node, Taint};
use crate::doctor::facts::{Installed, NodeContext, NodeFacts, Workload, listed_drivers};
use crate::doctor::report::{Finding, Report, Severity};
use crate::doctor::rules::node::{self, NodeCheck};

/// The number of nodes whose logs and events are read, for each group and in total.
const SAMPLES_OF_GROUP: usize = 3;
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
pub(crate) struct Analysis<'a> {
    installed: &'a Installed,
    nodes: &'a [NodeFacts],
    now: Timestamp,
    /// The findings about single nodes, such as a missing driver. Each group's finding is the cause
    /// of some of these.
    symptoms: Report,
    known_drivers: BTreeSet<String>,
    missing_drivers: MissingDrivers,
}

impl Group {
    fn samples(&self) -> &[usize] {
        &self.nodes[..self.nodes.len().min(SAMPLES_OF_GROUP)]
    }
}

fn join_group(groups: &mut Groups, node_check: NodeCheck, finding: Finding, nodes: &[usize]) {
    let group = groups.entry((node_check, finding.kind())).or_insert(Group {
        finding,
        nodes: Vec::new(),
    });
    group.nodes.extend(nodes);
}

impl<'a> Analysis<'a> {
    pub(crate) fn new(installed: &'a Installed, nodes: &'a [NodeFacts], now: Timestamp) -> Self {
        let symptoms = super::check_drivers(nodes, installed);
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

    /// Returns the UIDs of the DaemonSets that show signs of a problem.
    pub(crate) fn troubled_daemonsets(&self) -> HashSet<String> {
        let no_node = NodeFacts::empty("");
        let mut troubled = HashSet::new();
        for workload in &self.context(&no_node).workloads {
            let is_missed = |node| self.is_missing_plugin(node, workload);
            if workload
                .daemonset
                .is_some_and(|daemonset| !daemonset.is_ready())
                || self.nodes.iter().any(is_missed)
            {
                troubled.insert(workload.metadata.uid.clone());
            }
        }
        troubled
    }

    /// Returns the indices of the nodes whose logs and events should be read. `listed` contains the
    /// UIDs of the DaemonSets whose pods were listed.
    pub(crate) fn samples(&self, listed: &HashSet<String>) -> HashSet<usize> {
        let groups = self.groups(listed);
        let samples = groups.values().flat_map(Group::samples);
        samples.copied().take(MAX_SAMPLES).collect()
    }

    /// Reports each node that is missing a driver, and each cause with the nodes that it affects.
    pub(crate) fn check(self, listed: &HashSet<String>, report: &mut Report) {
        let installed = self.installed;
        let failures = [
            installed.daemonsets.as_ref().err(),
            installed.csidrivers.as_ref().err(),
        ];
        for failure in failures.into_iter().flatten() {
            report.skip(&failure.what, &failure.reason);
        }

        let mut refined = Groups::new();
        for ((node_check, _), group) in self.groups(listed) {
            self.refine(&node_check, group, &mut refined);
        }
        self.write(refined, report);
    }

    /// Groups the nodes by the checks that they fail. Logs and events are ignored here, because
    /// only the sampled nodes have them.
    fn groups(&self, listed: &HashSet<String>) -> Groups {
        let no_node = NodeFacts::empty("");
        let workloads = self.context(&no_node).workloads;

        let mut groups = Groups::new();
        for (index, facts) in self.nodes.iter().enumerate() {
            let is_missed = |workload| self.is_missing_plugin(facts, workload);
            if looks_unhealthy(facts) || workloads.iter().any(is_missed) {
                for (node_check, finding) in self.failed_checks(&facts.without_details(), listed) {
                    join_group(&mut groups, node_check, finding, &[index]);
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

    fn is_missing(&self, node: &NodeFacts, driver: &str) -> bool {
        self.missing_drivers
            .get(&node.name)
            .is_some_and(|drivers| drivers.iter().any(|name| name == driver))
    }

    /// Whether the node is missing the driver or the devices that this DaemonSet should provide.
    fn is_missing_plugin(&self, facts: &NodeFacts, workload: &Workload<'_>) -> bool {
        let (Some(node), Some(daemonset)) = (facts.object(), workload.daemonset) else {
            return false;
        };
        match &workload.csi_driver {
            Some(driver) if facts.listed_driver(driver).is_none() => {
                let awaits_it = |taint: &Taint| taint.awaited_driver() == Some(driver);
                self.is_missing(facts, driver)
                    || node::fits(daemonset, node)
                    || node.spec.taints.iter().any(awaits_it)
            }
            Some(_) => false,
            None => has_lost_devices(node),
        }
    }

    /// Returns the checks that this node fails, each with its finding.
    fn failed_checks(
        &self,
        facts: &NodeFacts,
        listed: &HashSet<String>,
    ) -> Vec<(NodeCheck, Finding)> {
        let context = self.context(facts);
        if let Some(finding) = first_error(&NodeCheck::Readiness, &context) {
            return vec![(NodeCheck::Readiness, finding)];
        }

        let mut failed_checks = Vec::new();
        for node_check in node::node_checks(&context) {
            if self.has_pods_for(&node_check, &context, listed)
                && let Some(finding) = first_error(&node_check, &context)
            {
                failed_checks.push((node_check, finding));
            }
        }
        failed_checks
    }

    /// Whether the pods that this check needs were listed. Without the list, a DaemonSet would
    /// appear to have no pods.
    fn has_pods_for(
        &self,
        node_check: &NodeCheck,
        context: &NodeContext<'_>,
        listed: &HashSet<String>,
    ) -> bool {
        let is_listed = |workload: &Workload<'_>| listed.contains(&workload.metadata.uid);
        match node_check {
            NodeCheck::CsiDriver(driver) => {
                let is_of_interest = self.is_missing(context.node, driver)
                    || !node::is_optional(context, node_check);
                is_of_interest && node::nearest_csi(context, driver).is_some_and(is_listed)
            }
            NodeCheck::Resource(resource) => context.serving(resource).into_iter().all(is_listed),
            NodeCheck::Workload(name) => context
                .workloads
                .iter()
                .any(|pod| pod.metadata.full_name() == *name && is_listed(pod)),
            _ => true,
        }
    }

    /// Repeats the check on the sampled nodes, this time with their logs and events. If all
    /// samples have the same cause, it is applied to the whole group.
    fn refine(&self, node_check: &NodeCheck, group: Group, refined: &mut Groups) {
        let nodes = self.nodes;
        let samples = group.samples();
        let answers = samples.iter().map(|&index| {
            first_error(node_check, &self.context(&nodes[index]))
                .unwrap_or_else(|| group.finding.clone())
        });
        let answers = Vec::from_iter(answers);
        let samples_agree = answers
            .windows(2)
            .all(|pair| pair[0].kind() == pair[1].kind());

        let rest = &group.nodes[samples.len()..];
        let finding_of_rest = match (answers.first(), rest.first()) {
            (Some(first), Some(_)) if samples_agree => Some(first.clone()),
            (_, Some(&index)) => first_error(node_check, &self.context(&nodes[index])),
            (_, None) => None,
        };
        for (&index, finding) in samples.iter().zip(answers) {
            join_group(refined, node_check.clone(), finding, &[index]);
        }
        if let Some(finding) = finding_of_rest {
            join_group(refined, node_check.clone(), finding, rest);
        }
    }

    fn write(mut self, groups: Groups, report: &mut Report) {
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
                let mut explained =
                    Vec::from_iter(self.missing_drivers.get(&facts.name).into_iter().flatten());
                match &node_check {
                    NodeCheck::Readiness => {}
                    NodeCheck::CsiDriver(driver) => {
                        explained.retain(|name| *name == driver);
                        is_needed |= facts.needs(driver);
                    }
                    _ => explained.clear(),
                }
                for driver in explained {
                    is_needed |= facts.needs(driver);
                    causes.insert((facts.name.clone(), driver.clone()), finding.code);
                }
            }

            // A large cluster always has some node with a problem, so this is an error only if a
            // pod needs the driver.
            if !is_needed {
                finding.severity = Severity::Warning;
            }
            report.add(finding.on_nodes(indices.iter().map(|&index| &nodes[index].name)));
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

fn first_error(node_check: &NodeCheck, context: &NodeContext<'_>) -> Option<Finding> {
    let mut report = Report::default();
    node_check.run(context, &mut report);
    report.take_first_error()
}

fn looks_unhealthy(facts: &NodeFacts) -> bool {
    // Only stale Leases were kept when they were listed.
    let has_stale_lease = matches!(facts.lease, Ok(Some(_)));
    let has_unready_pod = facts
        .pods
        .iter()
        .flatten()
        .any(|pod| pod.is_pending() || pod.container_statuses().any(|status| !status.ready));
    facts.object().is_some_and(|node| {
        has_stale_lease
            || has_unready_pod
            || node.is_known_not_ready()
            || has_lost_devices(node)
            || node.spec.taints.iter().any(Taint::is_startup_taint)
    })
}

fn has_lost_devices(node: &Node) -> bool {
    node.extended_resources()
        .any(|resource| node.allocatable(resource) == 0)
}
