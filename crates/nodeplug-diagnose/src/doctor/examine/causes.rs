//! Groups a cluster's nodes by what is wrong with them, with the checks that `--node` makes.
//!
//! A healthy cluster costs no request here. Pods are listed only for a DaemonSet that shows
//! trouble, and logs and events are read only on a few nodes of each group.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures_util::future::join_all;
use k8s_openapi::jiff::Timestamp;

use crate::doctor::chain::node::{self, Question};
use crate::doctor::facts::cluster::listed_drivers;
use crate::doctor::facts::objects::{DaemonSet, Node, Pod, Taint};
use crate::doctor::facts::reader::{Read, Reader, encode};
use crate::doctor::facts::remote::{Installed, NodeFacts, Scene, Workload};
use crate::doctor::report::{Finding, Report, Severity};

/// On how many nodes of a group, and in all, the logs and events are read.
const SAMPLES_OF_GROUP: usize = 3;
const MAX_SAMPLES: usize = 30;

/// The drivers that the report says a node lacks, by the node's name.
type Lacks = HashMap<String, Vec<String>>;
/// The nodes that answer one question with the same fault.
type Groups = BTreeMap<(Question, String), Group>;

struct Group {
    /// That of its first node.
    finding: Finding,
    /// As indices into the cluster's nodes.
    nodes: Vec<usize>,
}

/// What is the same for every node.
struct Inquiry<'a> {
    installed: &'a Installed,
    now: Timestamp,
    known_drivers: BTreeSet<String>,
    lacks: Lacks,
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
    let mut inquiry = Inquiry::new(installed, reader.now(), nodes, report);
    let suspects = inquiry.list_pods(reader, nodes, report).await;

    let mut groups = Groups::new();
    for index in suspects {
        for (question, finding) in inquiry.faults(&nodes[index]) {
            join_group(&mut groups, question, finding, &[index]);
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
    for ((question, _), group) in groups {
        inquiry.refine(&question, group, nodes, &mut refined);
    }
    inquiry.write(refined, nodes, report);
}

impl Group {
    fn samples(&self) -> &[usize] {
        &self.nodes[..self.nodes.len().min(SAMPLES_OF_GROUP)]
    }
}

fn join_group(groups: &mut Groups, question: Question, finding: Finding, nodes: &[usize]) {
    let group = groups.entry((question, finding.kind())).or_insert(Group {
        finding,
        nodes: Vec::new(),
    });
    group.nodes.extend(nodes);
}

impl<'a> Inquiry<'a> {
    fn new(installed: &'a Installed, now: Timestamp, nodes: &[NodeFacts], report: &Report) -> Self {
        let mut lacks = Lacks::new();
        for finding in report
            .findings()
            .iter()
            .filter(|finding| finding.is_lack_of_driver())
        {
            lacks
                .entry(finding.subject().into())
                .or_default()
                .extend(finding.plugin().map(String::from));
        }

        let entries = nodes
            .iter()
            .flat_map(|node| listed_drivers(node.known_csinode()));
        let known: BTreeSet<&String> = entries
            .map(|entry| &entry.name)
            .chain(lacks.values().flatten())
            .collect();
        Self {
            installed,
            now,
            known_drivers: known.into_iter().cloned().collect(),
            lacks,
            listed: HashSet::new(),
        }
    }

    fn scene<'s>(&'s self, node: &'s NodeFacts) -> Scene<'s> {
        Scene::new(
            self.installed,
            node,
            self.now,
            self.known_drivers.iter().map(String::as_str),
        )
    }

    fn lacks(&self, node: &NodeFacts, driver: &str) -> bool {
        self.lacks
            .get(&node.name)
            .is_some_and(|drivers| drivers.iter().any(|name| name == driver))
    }

    /// Gives the nodes the pods of each DaemonSet that shows trouble. Returns the nodes that do.
    async fn list_pods(
        &mut self,
        reader: &Reader<'_>,
        nodes: &mut [NodeFacts],
        report: &mut Report,
    ) -> BTreeSet<usize> {
        let mut suspects =
            BTreeSet::from_iter((0..nodes.len()).filter(|&index| shows_trouble(&nodes[index])));
        let nowhere = NodeFacts::empty("");
        let mut troubled = Vec::new();
        for (workload, set) in self
            .scene(&nowhere)
            .workloads
            .iter()
            .zip(self.installed.daemonsets.iter().flatten())
        {
            let missed_on = Vec::from_iter(
                (0..nodes.len()).filter(|&index| self.misses(&nodes[index], workload, set)),
            );
            if !missed_on.is_empty() || !set.is_ready() {
                troubled.push(set);
            }
            suspects.extend(missed_on);
        }

        let lists = join_all(troubled.iter().map(|set| read_pods_of(reader, set))).await;
        let indices: HashMap<String, usize> = nodes
            .iter()
            .map(|node| node.name.clone())
            .zip(0..)
            .collect();
        for (set, list) in troubled.into_iter().zip(lists) {
            let pods = match list {
                Ok(pods) => pods,
                Err(unread) => {
                    report.skip(unread.what, unread.reason);
                    continue;
                }
            };
            self.listed.insert(set.metadata.uid.clone());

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

    /// Whether a node is without what this DaemonSet should give it.
    fn misses(&self, facts: &NodeFacts, workload: &Workload<'_>, set: &DaemonSet) -> bool {
        let Some(node) = facts.object() else {
            return false;
        };
        match &workload.csi_driver {
            Some(driver) if facts.listed_driver(driver).is_none() => {
                let awaits_it = |taint: &Taint| taint.awaited_driver() == Some(driver);
                self.lacks(facts, driver)
                    || node::fits(set, node)
                    || node.spec.taints.iter().any(awaits_it)
            }
            Some(_) => false,
            None => has_lost_devices(node),
        }
    }

    /// The questions that this node answers with a fault.
    fn faults(&self, facts: &NodeFacts) -> Vec<(Question, Finding)> {
        let scene = self.scene(facts);
        if let Some(finding) = fault(&Question::Readiness, &scene) {
            return vec![(Question::Readiness, finding)];
        }

        let mut faults = Vec::new();
        for question in node::questions(&scene) {
            if self.can_answer(&question, &scene)
                && let Some(finding) = fault(&question, &scene)
            {
                faults.push((question, finding));
            }
        }
        faults
    }

    /// A DaemonSet whose pods were not listed would seem to have none.
    fn can_answer(&self, question: &Question, scene: &Scene<'_>) -> bool {
        let is_listed = |workload: &Workload<'_>| self.listed.contains(&workload.metadata.uid);
        match question {
            Question::CsiDriver(driver) => {
                let is_of_interest =
                    self.lacks(scene.node, driver) || !node::is_optional(scene, question);
                is_of_interest && node::nearest_csi(scene, driver).is_some_and(is_listed)
            }
            Question::Resource(resource) => scene.serving(resource).into_iter().all(is_listed),
            Question::Workload(name) => scene
                .workloads
                .iter()
                .any(|one| one.metadata.full_name() == *name && is_listed(one)),
            _ => true,
        }
    }

    /// Asks again on the nodes whose logs are read. If they agree, that stands for the whole group.
    fn refine(&self, question: &Question, group: Group, nodes: &[NodeFacts], refined: &mut Groups) {
        let samples = group.samples();
        let answers = samples.iter().map(|&index| {
            fault(question, &self.scene(&nodes[index])).unwrap_or_else(|| group.finding.clone())
        });
        let answers = Vec::from_iter(answers);
        let do_agree = answers
            .windows(2)
            .all(|pair| pair[0].kind() == pair[1].kind());

        let rest = &group.nodes[samples.len()..];
        let finding_of_rest = match (answers.first(), rest.first()) {
            (Some(first), Some(_)) if do_agree => Some(first.clone()),
            (_, Some(&index)) => fault(question, &self.scene(&nodes[index])),
            (_, None) => None,
        };
        for (&index, finding) in samples.iter().zip(answers) {
            join_group(refined, question.clone(), finding, &[index]);
        }
        if let Some(finding) = finding_of_rest {
            join_group(refined, question.clone(), finding, rest);
        }
    }

    fn write(&self, groups: Groups, nodes: &[NodeFacts], report: &mut Report) {
        let mut causes = HashMap::new();
        for (
            (question, _),
            Group {
                mut finding,
                nodes: indices,
            },
        ) in groups
        {
            let mut is_needed = false;
            for facts in indices.iter().map(|&index| &nodes[index]) {
                let mut explained =
                    Vec::from_iter(self.lacks.get(&facts.name).into_iter().flatten());
                match &question {
                    Question::Readiness => {}
                    Question::CsiDriver(driver) => {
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

            // A large cluster always has some node in trouble. It is an error once a pod is.
            if !is_needed {
                finding.set_severity(Severity::Warning);
            }
            report.add(finding.on_nodes(indices.iter().map(|&index| &nodes[index].name)));
        }
        report.set_causes(&causes);
    }
}

fn fault(question: &Question, scene: &Scene<'_>) -> Option<Finding> {
    let mut report = Report::empty();
    question.ask(scene, &mut report);
    report.take_first_error()
}

fn shows_trouble(facts: &NodeFacts) -> bool {
    // Only a Lease that is stale has been kept.
    let is_silent = matches!(facts.lease, Ok(Some(_)));
    facts.object().is_some_and(|node| {
        is_silent
            || node.is_known_not_ready()
            || has_lost_devices(node)
            || node.spec.taints.iter().any(Taint::is_for_start_up)
    })
}

fn has_lost_devices(node: &Node) -> bool {
    node.extended_resources()
        .any(|resource| node.allocatable(resource) == 0)
}

async fn read_pods_of(reader: &Reader<'_>, set: &DaemonSet) -> Read<Vec<Pod>> {
    let labels = set
        .template_labels()
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    let selector = encode(&Vec::from_iter(labels).join(","));
    let path = format!(
        "/api/v1/namespaces/{}/pods?labelSelector={selector}",
        encode(&set.metadata.namespace)
    );

    let mut pods: Vec<Pod> = reader
        .list(&format!("the pods of {}", set.metadata.full_name()), &path)
        .await?;
    pods.retain(|pod| pod.is_owned_by(&set.metadata));
    Ok(pods)
}
