//! Examines a whole cluster, using only the API server.
//!
//! A few list requests show which nodes are missing a driver. [`causes`] then examines those nodes
//! more closely.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;
use nodeplug_kube::migration::Controller;

use super::causes;
use crate::doctor::checks::{peers, volumes, waiting};
use crate::doctor::error::Step;
use crate::doctor::facts::access::Access;
use crate::doctor::facts::objects::{Lease, Node};
use crate::doctor::facts::reader::{Read, Reader};
use crate::doctor::facts::remote::{Installed, NodeFacts};
use crate::doctor::report::Report;
use crate::survey::{self, VolumeUse};

/// The result of the cluster-wide list requests.
struct Cluster {
    controller: Controller,
    /// Every node with its CSINode and the volumes of its pods.
    nodes: Vec<NodeFacts>,
    waiting_pods: HashMap<String, Timestamp>,
}

pub(crate) async fn run(access: &Access) -> Result<Report, Step> {
    let client = access.connect().await.map_err(Step::ReadCluster)?;
    let reader = Reader::new(client, &access.progress);
    let (cluster, (installed, leases)) = tokio::try_join!(read_nodes(&reader), async {
        Ok(tokio::join!(
            Installed::read(&reader),
            read_stale_leases(&reader)
        ))
    })?;
    let mut nodes = cluster.nodes;

    let mut report = Report::of_cluster(nodes.len());
    match leases {
        Ok(mut leases) => {
            for node in &mut nodes {
                node.lease = Ok(leases.remove(&node.name));
            }
        }
        Err(unread) => report.skip(unread.what, unread.reason),
    }
    check_nodes(&nodes, &cluster.controller, &mut report);
    causes::find(&reader, &installed, &mut nodes, &mut report).await;
    waiting::check(&nodes, &cluster.waiting_pods, reader.now(), &mut report);
    report.sort();
    Ok(report)
}

/// Returns the Leases that their kubelets have stopped renewing, by node name.
async fn read_stale_leases(reader: &Reader<'_>) -> Read<HashMap<String, Lease>> {
    let path = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
    // All pages are a snapshot from the time of the first page, however long the list takes.
    let mut listed_at = None;
    let keep_stale = |leases: &mut Vec<Lease>| {
        let now = *listed_at.get_or_insert_with(|| reader.now());
        leases.retain(|lease| lease.age_if_stale(now).is_some());
        true
    };

    let leases = reader
        .list_while("the nodes' Leases", path, keep_stale)
        .await?;
    let by_name = leases
        .into_iter()
        .map(|lease| (lease.metadata.name.clone(), lease));
    Ok(by_name.collect())
}

async fn read_nodes(reader: &Reader<'_>) -> Result<Cluster, Step> {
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
                client.server_release(),
                survey::csinodes(client, progress),
                survey::volumes(client, progress)
            );
            lists.map_err(Step::Request)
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
    Ok(Cluster {
        controller: Controller::of_release(release),
        nodes: nodes.collect(),
        waiting_pods: volumes.waiting_pods,
    })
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
