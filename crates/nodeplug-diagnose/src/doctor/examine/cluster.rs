//! The examination of a whole cluster, through the API server alone.

use std::collections::HashMap;

use nodeplug_kube::cluster;
use nodeplug_kube::migration::Controller;
use nodeplug_kube::survey::{Survey, VolumeUse};

use crate::doctor::checks::{peers, volumes};
use crate::doctor::facts::access::Access;
use crate::doctor::report::Report;

pub(crate) async fn run(access: &Access) -> Result<Report, cluster::Error> {
    let client = access.connect().await?;
    let (release, survey) = tokio::try_join!(
        cluster::server_release(&client),
        Survey::take(&client, &access.progress),
    )?;
    Ok(check_nodes(survey, &Controller::of_release(release)))
}

fn check_nodes(survey: Survey, controller: &Controller) -> Report {
    let mut uses_by_node = HashMap::<String, Vec<VolumeUse>>::new();
    for used in survey.uses {
        uses_by_node
            .entry(used.node.clone())
            .or_default()
            .push(used);
    }
    let driver_counts = peers::DriverCounts::of(survey.nodes.values());

    let mut report = Report::of_cluster(survey.nodes.len());
    for (name, node) in &survey.nodes {
        let csinode = node.csinode.as_ref();
        let uses = uses_by_node.remove(name).unwrap_or_default();

        volumes::check_migrated(name, csinode, &uses, controller, &mut report);
        let missing_drivers = volumes::check_csi(name, csinode, &uses, &mut report);
        peers::check(name, node, &driver_counts, &missing_drivers, &mut report);
    }
    report.sort();
    report
}
