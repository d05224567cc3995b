//! The examination of a whole cluster, through the API server alone.
//!
//! It finds the nodes that lack a driver from a few lists. [`causes`] then looks closer at those.

use std::collections::HashMap;

use nodeplug_kube::cluster;
use nodeplug_kube::migration::Controller;
use nodeplug_kube::survey::{self, VolumeUse};

use super::causes;
use crate::doctor::checks::{peers, volumes};
use crate::doctor::facts::access::Access;
use crate::doctor::facts::objects::Node;
use crate::doctor::facts::reader::Reader;
use crate::doctor::facts::remote::{Installed, NodeFacts};
use crate::doctor::report::Report;
use crate::error::Step;

pub(crate) async fn run(access: &Access) -> Result<Report, Step> {
    let client = access.connect().await.map_err(Step::ReadCluster)?;
    let reader = Reader::new(client, &access.progress);
    let ((controller, mut nodes), installed) = tokio::try_join!(read_nodes(&reader), async {
        Ok(Installed::read(&reader).await)
    })?;

    let mut report = Report::of_cluster(nodes.len());
    check_nodes(&nodes, &controller, &mut report);
    causes::find(&reader, &installed, &mut nodes, &mut report).await;
    report.sort();
    Ok(report)
}

/// Every node with its CSINode and the volumes of its pods.
async fn read_nodes(reader: &Reader<'_>) -> Result<(Controller, Vec<NodeFacts>), Step> {
    let (client, progress) = (&reader.client, reader.progress);
    let (nodes, (release, mut csinodes, volumes)) = tokio::try_join!(
        async {
            reader
                .list::<Node>("the Nodes", "/api/v1/nodes")
                .await
                .map_err(Step::ReadObject)
        },
        async {
            let lists = tokio::try_join!(
                cluster::server_release(client),
                survey::csinodes(client, progress),
                survey::volumes(client, progress)
            );
            lists.map_err(Step::ReadCluster)
        },
    )?;

    let mut uses_by_node = HashMap::<String, Vec<VolumeUse>>::new();
    for used in volumes.uses {
        uses_by_node
            .entry(used.node.clone())
            .or_default()
            .push(used);
    }
    let nodes = nodes.into_iter().map(|node| {
        let mut facts = NodeFacts::empty(node.name());
        facts.csinode = Ok(csinodes.remove(node.name()));
        facts.uses = Ok(uses_by_node.remove(node.name()).unwrap_or_default());
        facts.node = Ok(Some(node));
        facts
    });
    Ok((Controller::of_release(release), nodes.collect()))
}

fn check_nodes(nodes: &[NodeFacts], controller: &Controller, report: &mut Report) {
    let driver_counts = peers::DriverCounts::of(nodes);
    for facts in nodes {
        let (name, csinode) = (&facts.name, facts.known_csinode());
        let uses = facts.uses.as_deref().unwrap_or_default();

        volumes::check_migrated(name, csinode, uses, controller, report);
        let missing_drivers = volumes::check_csi(name, csinode, uses, report);
        peers::check(facts, &driver_counts, &missing_drivers, report);
        if let Some(node) = facts.object() {
            volumes::check_drained(node, csinode, controller, report);
        }
    }
}
