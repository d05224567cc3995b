//! Groups a cluster's nodes by their problem, using the same checks as `--node`.
//!
//! For a healthy cluster this module makes no requests. It lists pods only for a DaemonSet that
//! shows signs of a problem, and reads logs and events on only a few nodes of each group.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures_util::future::join_all;
use k8s_openapi::jiff::Timestamp;

use crate::doctor::chain::node::{self, NodeCheck};
use crate::doctor::facts::cluster::listed_drivers;
use crate::doctor::facts::objects::{DaemonSet, Node, Pod, Taint};
use crate::doctor::facts::reader::{Read, Reader, encode};
use crate::doctor::facts::remote::{Installed, NodeContext, NodeFacts, Workload};
use crate::doctor::report::{Finding, Report, Severity};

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
struct Analysis<'a> {
    installed: &'a Installed,
    now: Timestamp,
    known_drivers: BTreeSet<String>,
    missing_drivers: MissingDrivers,
    /// The DaemonSets whose pods have been listed, by UID.
    listed: HashSet<String>,
}

pub(super) async fn find(
    reader: &Reader<'_>,
    installed: &Installed,
    nodes: &mut [NodeFacts],
    report: &mut Report,
) {
    for unread in [
        installed.daemonsets.as_ref().err(),
        installed.csidrivers.as_ref().err(),
    ]
    .into_iter()
    .flatten()
    {
        report.skip(&unread.what, &unread.reason);
    }
    let mut analysis = Analysis::new(installed, reader.now(), nodes, report);
    let suspects = analysis.list_pods(reader, nodes, report).await;

    let mut groups = Groups::new();
    for index in suspects {
        for (node_check, finding) in analysis.failed_checks(&nodes[index]) {
            join_group(&mut groups, node_check, finding, &[index]);
        }
    }

    let samples: HashSet<usize> = groups
        .values()
        .flat_map(Group::samples)
        .copied()
        .take(MAX_SAMPLES)
        .collect();
    let sampled = nodes
        .iter_mut()
        .enumerate()
        .filter(|(index, _)| samples.contains(index));
    join_all(sampled.map(|(_, node)| node.read_details(reader, installed))).await;

    let mut refined = Groups::new();
    for ((node_check, _), group) in groups {
        analysis.refine(&node_check, group, nodes, &mut refined);
    }
    analysis.write(refined, nodes, report);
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
    fn new(installed: &'a Installed, now: Timestamp, nodes: &[NodeFacts], report: &Report) -> Self {
        let mut missing_drivers = MissingDrivers::new();
        for finding in report
            .findings()
            .iter()
            .filter(|finding| finding.is_missing_driver())
        {
            missing_drivers
                .entry(finding.subject().into())
                .or_default()
                .extend(finding.plugin().map(String::from));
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
            now,
            known_drivers: known.into_iter().cloned().collect(),
            missing_drivers,
            listed: HashSet::new(),
        }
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

    /// Lists the pods of each DaemonSet that shows signs of a problem, and adds them to their
    /// nodes' facts. Returns the indices of the nodes that need a closer check.
    async fn list_pods(
        &mut self,
        reader: &Reader<'_>,
        nodes: &mut [NodeFacts],
        report: &mut Report,
    ) -> BTreeSet<usize> {
        let mut suspects =
            BTreeSet::from_iter((0..nodes.len()).filter(|&index| looks_unhealthy(&nodes[index])));
        let no_node = NodeFacts::empty("");
        let mut troubled = Vec::new();
        for (workload, daemonset) in self
            .context(&no_node)
            .workloads
            .iter()
            .zip(self.installed.daemonsets.iter().flatten())
        {
            let missed_on = Vec::from_iter(
                (0..nodes.len())
                    .filter(|&index| self.is_missing_plugin(&nodes[index], workload, daemonset)),
            );
            if !missed_on.is_empty() || !daemonset.is_ready() {
                troubled.push(daemonset);
            }
            suspects.extend(missed_on);
        }

        let lists = join_all(
            troubled
                .iter()
                .map(|daemonset| read_pods_of(reader, daemonset)),
        )
        .await;
        let indices: HashMap<String, usize> = nodes
            .iter()
            .map(|node| node.name.clone())
            .zip(0..)
            .collect();
        for (daemonset, list) in troubled.into_iter().zip(lists) {
            let pods = match list {
                Ok(pods) => pods,
                Err(unread) => {
                    report.skip(unread.what, unread.reason);
                    continue;
                }
            };
            self.listed.insert(daemonset.metadata.uid.clone());

            for pod in pods {
                if let Some(&index) = pod.node().and_then(|name| indices.get(name))
                    && let Ok(on_node) = &mut nodes[index].pods
                {
                    if pod.is_pending() || pod.container_statuses().any(|status| !status.ready) {
                        suspects.insert(index);
                    }
                    on_node.push(pod);
                }
            }
        }
        suspects
    }

    /// Whether the node is missing the driver or the devices that this DaemonSet should provide.
    fn is_missing_plugin(
        &self,
        facts: &NodeFacts,
        workload: &Workload<'_>,
        daemonset: &DaemonSet,
    ) -> bool {
        let Some(node) = facts.object() else {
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
    fn failed_checks(&self, facts: &NodeFacts) -> Vec<(NodeCheck, Finding)> {
        let context = self.context(facts);
        if let Some(finding) = first_error(&NodeCheck::Readiness, &context) {
            return vec![(NodeCheck::Readiness, finding)];
        }

        let mut failed_checks = Vec::new();
        for node_check in node::node_checks(&context) {
            if self.has_pods_for(&node_check, &context)
                && let Some(finding) = first_error(&node_check, &context)
            {
                failed_checks.push((node_check, finding));
            }
        }
        failed_checks
    }

    /// Whether the pods that this check needs were listed. Without the list, a DaemonSet would
    /// appear to have no pods.
    fn has_pods_for(&self, node_check: &NodeCheck, context: &NodeContext<'_>) -> bool {
        let is_listed = |workload: &Workload<'_>| self.listed.contains(&workload.metadata.uid);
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
                .any(|one| one.metadata.full_name() == *name && is_listed(one)),
            _ => true,
        }
    }

    /// Repeats the check on the sampled nodes, whose logs and events have now been read. If all
    /// samples have the same cause, it is applied to the whole group.
    fn refine(
        &self,
        node_check: &NodeCheck,
        group: Group,
        nodes: &[NodeFacts],
        refined: &mut Groups,
    ) {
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

    fn write(&self, groups: Groups, nodes: &[NodeFacts], report: &mut Report) {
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
                    causes.insert(
                        (facts.name.clone(), driver.clone()),
                        finding.code().to_owned(),
                    );
                }
            }

            // A large cluster always has some node with a problem, so this is an error only if a
            // pod needs the driver.
            if !is_needed {
                finding.set_severity(Severity::Warning);
            }
            report.add(finding.on_nodes(indices.iter().map(|&index| &nodes[index].name)));
        }
        report.set_causes(&causes);
    }
}

fn first_error(node_check: &NodeCheck, context: &NodeContext<'_>) -> Option<Finding> {
    let mut report = Report::empty();
    node_check.run(context, &mut report);
    report.take_first_error()
}

fn looks_unhealthy(facts: &NodeFacts) -> bool {
    // Only stale Leases were kept when they were listed.
    let has_stale_lease = matches!(facts.lease, Ok(Some(_)));
    facts.object().is_some_and(|node| {
        has_stale_lease
            || node.is_known_not_ready()
            || has_lost_devices(node)
            || node.spec.taints.iter().any(Taint::is_for_start_up)
    })
}

fn has_lost_devices(node: &Node) -> bool {
    node.extended_resources()
        .any(|resource| node.allocatable(resource) == 0)
}

async fn read_pods_of(reader: &Reader<'_>, daemonset: &DaemonSet) -> Read<Vec<Pod>> {
    let labels = daemonset
        .template_labels()
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    let selector = encode(&Vec::from_iter(labels).join(","));
    let path = format!(
        "/api/v1/namespaces/{}/pods?labelSelector={selector}",
        encode(&daemonset.metadata.namespace)
    );

    let mut pods: Vec<Pod> = reader
        .list(
            &format!("the pods of {}", daemonset.metadata.full_name()),
            &path,
        )
        .await?;
    pods.retain(|pod| pod.is_owned_by(&daemonset.metadata));
    Ok(pods)
}
