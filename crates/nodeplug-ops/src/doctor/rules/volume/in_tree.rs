//! Finds pods whose volumes need a driver that their node does not have.
//!
//! Codes: `migrated-without-driver`, `migrated-without-drain`, `missing-from-csinode`,
//! `volume-type-removed`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::storage::v1::CSINode;
use nodeplug_kube::migration::{Controller, InTreePlugin, MigrationState, RemovedPlugin};

use super::advice::{EXAMINE_NODE, examine_node_command};
use crate::doctor::facts::cluster::listed_driver;
use crate::doctor::facts::objects::Node;
use crate::doctor::report::{Finding, Report};
use crate::doctor::shell::quote;
use crate::survey::{Source, VolumeUse};

/// Pods, as `namespace/name`.
type Pods<'a> = BTreeSet<&'a str>;

/// Checks the in-tree volumes in `uses`, which lists the volumes of the pods on `node`.
pub(crate) fn check_migrated(
    node: &str,
    csinode: Option<&CSINode>,
    uses: &[VolumeUse],
    controller: &Controller,
    report: &mut Report,
) {
    let mut pods_by_plugin = BTreeMap::<_, Pods<'_>>::new();
    for used in uses {
        if let Some(plugin) = used.source.plugin() {
            pods_by_plugin.entry(plugin).or_default().insert(&used.pod);
        }
    }

    for (plugin, pods) in pods_by_plugin {
        if controller.standing(plugin, csinode) != MigrationState::DriverMissing {
            continue;
        }
        let driver = plugin.driver();
        let message = format!(
            "{plugin} is migrated to CSI on this node, but the node is missing {driver}, which {}",
            who_needs_it(&pods)
        );
        let fix = format!("Install {driver} on this node.");
        report
            .add(Finding::error("migrated-without-driver", node, message, fix).with_plugin(driver));
    }
    check_removed(node, uses, controller, report);
}

/// Finds the volumes whose type this Kubernetes version has removed. `uses` lists the volumes of
/// the pods on `node`.
pub(crate) fn check_removed(
    node: &str,
    uses: &[VolumeUse],
    controller: &Controller,
    report: &mut Report,
) {
    for &plugin in RemovedPlugin::ALL {
        let of_plugin = uses
            .iter()
            .filter(|used| used.source == Source::Removed(plugin));
        let pods: Pods<'_> = of_plugin.map(|used| used.pod.as_str()).collect();
        if controller.has_removed(plugin) && !pods.is_empty() {
            report.add(removed(
                plugin,
                node,
                &format!(", which {}", who_needs_it(&pods)),
            ));
        }
    }
}

/// Returns the finding for a removed volume type. `remark` is appended to the message.
pub(crate) fn removed(plugin: RemovedPlugin, subject: &str, remark: &str) -> Finding {
    let message = format!(
        "Kubernetes 1.{} removed {plugin}{remark}",
        plugin.removed_in()
    );
    let fix = format!(
        "Volumes of this type can no longer be mounted, so {}.",
        plugin.advice()
    );
    Finding::error("volume-type-removed", subject, message, fix).with_plugin(plugin.name())
}

/// Finds volumes that were attached before their plugin was migrated on `node`.
pub(crate) fn check_drained(
    node: &Node,
    csinode: Option<&CSINode>,
    controller: &Controller,
    report: &mut Report,
) {
    let volumes = node.volumes();
    for &plugin in InTreePlugin::ALL {
        let is_stranded =
            |name: &str| controller.stranded_by_migration(name, csinode) == Some(plugin);
        let in_tree = Vec::from_iter(volumes.iter().filter(|name| is_stranded(name)));
        if in_tree.is_empty() {
            continue;
        }

        let message = format!(
            "{plugin} was migrated to CSI without draining the node. The Node still lists {} \
             under its in-tree name, so CSI can neither unmount nor detach the volume",
            in_tree[0]
        );
        let advice =
            "Drain the node. If the volume is still listed afterwards, reboot the machine:";
        let command = format!("kubectl drain {} --ignore-daemonsets", quote(node.name()));
        let finding = Finding::warning("migrated-without-drain", node.name(), message, advice);
        report.add(
            finding
                .with_command(command)
                .with_evidence(&in_tree[1..])
                .with_plugin(plugin.driver()),
        );
    }
}

/// Checks the CSI volumes in `uses`, which lists the volumes of the pods on `node`. Returns the
/// missing drivers.
pub(crate) fn check_csi<'a>(
    node: &str,
    csinode: Option<&CSINode>,
    uses: &'a [VolumeUse],
    report: &mut Report,
) -> BTreeSet<&'a str> {
    let mut pods_by_missing_driver = BTreeMap::<&str, Pods<'_>>::new();
    for used in uses {
        if let Source::Csi(driver) = &used.source
            && listed_driver(csinode, driver).is_none()
        {
            let pods = pods_by_missing_driver.entry(driver).or_default();
            pods.insert(&used.pod);
        }
    }

    for (driver, pods) in &pods_by_missing_driver {
        let message = format!("the node is missing {driver}, which {}", who_needs_it(pods));
        report.add(
            Finding::error("missing-from-csinode", node, message, EXAMINE_NODE)
                .with_command(examine_node_command(node))
                .with_plugin(driver),
        );
    }
    pods_by_missing_driver.into_keys().collect()
}

fn who_needs_it(pods: &Pods<'_>) -> String {
    let first = pods.first().copied().unwrap_or_default();
    match pods.len() {
        1 => format!("the pod {first} needs"),
        count => format!("{count} pods need, such as {first}"),
    }
}

#[cfg(test)]
mod tests {
    use nodeplug_kube::migration::Stage;
    use serde_json::json;

    use super::*;
    use crate::doctor::facts::cluster::csinode_with;

    const EBS: InTreePlugin = InTreePlugin::AwsEbs;

    fn used(pod: &str, source: Source) -> VolumeUse {
        VolumeUse {
            pod: pod.into(),
            node: "n".into(),
            volume: "v".into(),
            source,
        }
    }

    fn check_ebs(stage: Stage, drivers: &[&str]) -> Vec<String> {
        let controller = Controller::of_release(34).with(EBS, stage);
        let uses = [used("a", Source::InTree(EBS))];
        let csinode = csinode_with(drivers);

        let mut report = Report::empty();
        check_migrated("n", Some(&csinode), &uses, &controller, &mut report);
        report.summary()
    }

    #[test]
    fn a_migrated_volume_needs_its_driver() {
        assert_eq!(
            check_ebs(Stage::Complete, &[]),
            ["migrated-without-driver n"]
        );
        assert_eq!(check_ebs(Stage::Complete, &[EBS.driver()]), [""; 0]);
    }

    #[test]
    fn a_volume_that_stays_in_tree_needs_no_driver() {
        assert_eq!(check_ebs(Stage::Off, &[]), [""; 0]);
    }

    #[test]
    fn a_volume_under_its_in_tree_name_is_a_warning_once_its_plugin_is_migrated() {
        let found = |stage, volume: &str| {
            let node = json!({"metadata": {"name": "n"}, "status": {"volumesInUse": [volume]}});
            let controller = Controller::of_release(34).with(EBS, stage);
            let mut report = Report::empty();
            check_drained(
                &serde_json::from_value(node).unwrap(),
                None,
                &controller,
                &mut report,
            );
            report.summary()
        };
        let in_tree = "kubernetes.io/aws-ebs/aws://a/vol-1";

        assert_eq!(
            found(Stage::Complete, in_tree),
            ["migrated-without-drain n"]
        );
        assert_eq!(found(Stage::Off, in_tree), [""; 0]);
        assert_eq!(
            found(Stage::Complete, "kubernetes.io/csi/ebs.csi.aws.com^vol-1"),
            [""; 0]
        );
    }

    #[test]
    fn a_missing_driver_is_reported_once_and_counts_each_pod_once() {
        let csi = |pod, driver: &str| used(pod, Source::Csi(driver.into()));
        let uses = [
            csi("b", "d"),
            csi("a", "d"),
            csi("a", "d"),
            csi("c", "here"),
        ];

        let mut report = Report::empty();
        let missing = check_csi("n", Some(&csinode_with(&["here"])), &uses, &mut report);

        assert_eq!(missing, BTreeSet::from(["d"]));
        assert_eq!(report.summary(), ["missing-from-csinode n"]);
        let message = report.findings()[0].message();
        assert_eq!(
            message,
            "the node is missing d, which 2 pods need, such as a"
        );
    }
}
