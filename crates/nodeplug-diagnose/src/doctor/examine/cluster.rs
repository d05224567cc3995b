//! Which nodes lack a driver, from the API server alone.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::storage::v1::CSINode;
use nodeplug_kube::cluster;
use nodeplug_kube::migration::{Controller, Standing};
use nodeplug_kube::survey::{Node, Source, Survey, VolumeUse};

use crate::doctor::Access;
use crate::doctor::Report;
use crate::doctor::count;

pub async fn examine_cluster(access: &Access) -> anyhow::Result<Report> {
    let client = access.client().await?;
    let survey = async { Survey::take(&client, &access.progress).await };
    let (release, mut survey) = tokio::try_join!(cluster::server_release(&client), survey)?;
    let controller = Controller::of_release(release);
    let mut report = Report {
        nodes: Some(survey.nodes.len()),
        ..Report::default()
    };
    let mut reported = BTreeSet::new();
    survey.uses.sort_by(|a, b| a.node.cmp(&b.node));
    for uses in survey.uses.chunk_by(|a, b| a.node == b.node) {
        let Some((node, Node { csinode, .. })) = uses
            .first()
            .and_then(|used| survey.nodes.get_key_value(&used.node))
        else {
            continue;
        };
        report_migrated_without_driver(&controller, csinode.as_ref(), uses, &mut report);
        let lacks = |driver: &&str| !drivers(csinode.as_ref()).any(|listed| listed == *driver);
        for (driver, pods) in pods_by(uses, |source| {
            if let Source::Csi(driver) = source {
                Some(driver.as_str()).filter(lacks)
            } else {
                None
            }
        }) {
            report.error(
                "missing-from-csinode",
                node,
                format!("it lacks {driver}, which {}", needed_by(&pods)),
                look_closer(node),
            );
            reported.insert((node.as_str(), driver));
        }
    }
    report_behind_peers(&survey, &reported, &mut report);
    Ok(report.sorted())
}

/// `uses` are those of one node.
pub(crate) fn report_migrated_without_driver(
    controller: &Controller,
    csinode: Option<&CSINode>,
    uses: &[VolumeUse],
    report: &mut Report,
) {
    let Some(VolumeUse { node, .. }) = uses.first() else {
        return;
    };
    let is_stuck = |plugin: &_| controller.standing(*plugin, csinode) == Standing::DriverMissing;
    for (plugin, pods) in pods_by(uses, |source| source.plugin().filter(is_stuck)) {
        let message = format!(
            "{plugin} is migrated here, but the node lacks {}, which {}",
            plugin.driver(),
            needed_by(&pods)
        );
        report.error(
            "migrated-without-driver",
            node,
            message,
            format!("Install {} on this node.", plugin.driver()),
        );
    }
}

/// A driver that most of a node's peers have.
fn report_behind_peers(survey: &Survey, reported: &BTreeSet<(&str, &str)>, report: &mut Report) {
    let mut groups = HashMap::<_, (usize, BTreeMap<&str, usize>)>::new();
    for Node {
        csinode,
        peer_group,
    } in survey.nodes.values()
    {
        let (size, counts) = groups.entry(peer_group).or_default();
        *size += 1;
        drivers(csinode.as_ref()).for_each(|driver| *counts.entry(driver).or_default() += 1);
    }
    for (
        node,
        Node {
            csinode,
            peer_group,
        },
    ) in &survey.nodes
    {
        let Some((size, counts)) = groups.get(peer_group) else {
            continue;
        };
        for (&driver, having) in counts.iter().filter(|(_, having)| *having * 2 >= *size) {
            if !reported.contains(&(node, driver))
                && !drivers(csinode.as_ref()).any(|listed| listed == driver)
            {
                report.warning(
                    "missing-unlike-peers",
                    node,
                    format!(
                        "it lacks {driver}, unlike {having} of its {}",
                        count(size - 1, "peer")
                    ),
                    look_closer(node),
                );
            }
        }
    }
}

fn drivers(csinode: Option<&CSINode>) -> impl Iterator<Item = &str> {
    csinode
        .into_iter()
        .flat_map(|csinode| &csinode.spec.drivers)
        .map(|driver| driver.name.as_str())
}

fn pods_by<'a, K: Ord>(
    uses: &'a [VolumeUse],
    key: impl Fn(&'a Source) -> Option<K>,
) -> BTreeMap<K, BTreeSet<&'a str>> {
    let mut pods = BTreeMap::<K, BTreeSet<&str>>::new();
    for (key, used) in uses
        .iter()
        .filter_map(|used| Some((key(&used.source)?, used)))
    {
        pods.entry(key).or_default().insert(&used.pod);
    }
    pods
}

fn needed_by(pods: &BTreeSet<&str>) -> String {
    let first = pods.first().unwrap_or(&"");
    if pods.len() == 1 {
        format!("the pod {first} needs")
    } else {
        format!("{} pods need, such as {first}", pods.len())
    }
}

fn look_closer(node: &str) -> String {
    format!(
        "Check that the driver's DaemonSet has a pod on {node}. If it has, run nodeplug doctor there."
    )
}
