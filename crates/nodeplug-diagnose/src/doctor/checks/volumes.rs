//! Finds pods whose volumes need a driver that their node lacks.
//!
//! Codes: `migrated-without-driver`, `missing-from-csinode`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::storage::v1::CSINode;
use nodeplug_kube::migration::{Controller, Standing};
use nodeplug_kube::survey::{Source, VolumeUse};

use super::advice::examine_that_node;
use crate::doctor::facts::cluster::listed_driver;
use crate::doctor::report::Report;

/// Pods, as `namespace/name`.
type Pods<'a> = BTreeSet<&'a str>;

/// Checks the in-tree volumes among `uses`, which are those on `node`.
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
        if controller.standing(plugin, csinode) != Standing::DriverMissing {
            continue;
        }
        let driver = plugin.driver();
        let message = format!(
            "{plugin} is migrated here, but the node lacks {driver}, which {}",
            who_needs_it(&pods)
        );
        let fix = format!("Install {driver} on this node.");
        report.error("migrated-without-driver", node, message, fix);
    }
}

/// Checks the CSI volumes among `uses`, which are those on `node`. Gives the missing drivers.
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
        let message = format!("it lacks {driver}, which {}", who_needs_it(pods));
        let fix = examine_that_node(node);
        report.error("missing-from-csinode", node, message, fix);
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
    use nodeplug_kube::migration::{InTreePlugin, Stage};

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

        let mut report = Report::default();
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
    fn a_missing_driver_is_reported_once_and_counts_each_pod_once() {
        let csi = |pod, driver: &str| used(pod, Source::Csi(driver.into()));
        let uses = [
            csi("b", "d"),
            csi("a", "d"),
            csi("a", "d"),
            csi("c", "here"),
        ];

        let mut report = Report::default();
        let missing = check_csi("n", Some(&csinode_with(&["here"])), &uses, &mut report);

        assert_eq!(missing, BTreeSet::from(["d"]));
        assert_eq!(report.summary(), ["missing-from-csinode n"]);
        let message = report.findings()[0].message();
        assert_eq!(message, "it lacks d, which 2 pods need, such as a");
    }
}
