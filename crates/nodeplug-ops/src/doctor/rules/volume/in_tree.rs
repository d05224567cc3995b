//! Finds in-tree volumes that no longer work, because their plugin is migrated to CSI or removed.
//!
//! Codes: `migrated-without-driver`, `migrated-without-drain`, `volume-type-removed`,
//! `volume-untranslatable`.

use std::collections::BTreeSet;

use nodeplug_kube::migration::{Controller, InTreePlugin, MigrationState, RemovedPlugin};

use crate::doctor::facts::NodeFacts;
use crate::doctor::report::{Finding, Report};
use crate::doctor::rules::volume;
use crate::doctor::shell::quote;
use crate::survey::Source;

/// Checks that the node has the driver of each migrated plugin that its pods use.
pub(crate) fn check_migrated(node: &NodeFacts, controller: &Controller, report: &mut Report) {
    let plugins = node
        .volume_uses
        .iter()
        .flatten()
        .filter_map(|used| used.source.migratable_plugin());
    for plugin in BTreeSet::from_iter(plugins) {
        if controller.migration_state(plugin, node.known_csinode()) == MigrationState::DriverMissing
        {
            report.add(missing_driver_finding(node, plugin));
        }
    }
}

/// Returns the finding for a migrated plugin whose CSI driver is missing.
pub(crate) fn missing_driver_finding(node: &NodeFacts, plugin: InTreePlugin) -> Finding {
    let driver = plugin.driver();
    let (subject, scope) = match node.name.as_str() {
        "" => (driver, "cluster"),
        name => (name, "node"),
    };
    let users = volume::needed_by_clause(node, |source| source.migratable_plugin() == Some(plugin));
    let message =
        format!("{plugin} is migrated to CSI, but the {scope} is missing {driver}{users}");
    let fix = format!("Install {driver}, and check that it runs on every node that needs it.");
    Finding::error("migrated-without-driver", subject, message, fix).with_plugin(driver)
}

/// Reports each volume type that the node's pods use, but that this Kubernetes version has removed.
pub(crate) fn check_removed(node: &NodeFacts, controller: &Controller, report: &mut Report) {
    for &plugin in RemovedPlugin::ALL {
        let mut uses = node.volume_uses.iter().flatten();
        if controller.has_removed(plugin) && uses.any(|used| used.source == Source::Removed(plugin))
        {
            report.add(removed_finding(node, plugin, &node.name));
        }
    }
}

/// Returns the finding for a removed volume type. `subject` is the name of the node or of one
/// volume.
pub(crate) fn removed_finding(node: &NodeFacts, plugin: RemovedPlugin, subject: &str) -> Finding {
    let users = volume::needed_by_clause(node, |source| *source == Source::Removed(plugin));
    let message = format!(
        "Kubernetes 1.{} removed {plugin}{users}",
        plugin.removed_in()
    );
    let fix = format!(
        "Volumes of this type can no longer be mounted, so {}.",
        plugin.advice()
    );
    Finding::error("volume-type-removed", subject, message, fix).with_plugin(plugin.name())
}

/// Returns the finding for a migrated volume that has a field with no equivalent in CSI.
pub(crate) fn untranslatable_finding(plugin: InTreePlugin, name: &str, reason: &str) -> Finding {
    let message =
        format!("{plugin} is migrated, but this volume cannot be translated to CSI: {reason}");
    let fix = "Recreate the volume with that field corrected.";
    Finding::error("volume-untranslatable", name, message, fix)
}

/// Warns about volumes that were attached before their plugin was migrated on the node.
pub(crate) fn check_drained(facts: &NodeFacts, controller: &Controller, report: &mut Report) {
    let (Some(node), csinode) = (facts.known_node(), facts.known_csinode()) else {
        return;
    };
    let volumes = node.attached_or_in_use_volumes();
    for &plugin in InTreePlugin::ALL {
        let is_undrained =
            |name: &str| controller.plugin_of_stranded_volume(name, csinode) == Some(plugin);
        let undrained_volumes = Vec::from_iter(volumes.iter().filter(|name| is_undrained(name)));
        if undrained_volumes.is_empty() {
            continue;
        }

        let message = format!(
            "{plugin} was migrated to CSI without draining the node. The Node still lists {} \
             under its in-tree name, so CSI can neither unmount nor detach the volume",
            undrained_volumes[0]
        );
        let advice =
            "Drain the node. If the volume is still listed afterwards, reboot the machine:";
        let command = format!("kubectl drain {} --ignore-daemonsets", quote(node.name()));
        let finding = Finding::warning("migrated-without-drain", node.name(), message, advice);
        report.add(
            finding
                .with_command(command)
                .with_evidence(&undrained_volumes[1..])
                .with_plugin(plugin.driver()),
        );
    }
}

#[cfg(test)]
mod tests {
    use crate::survey::VolumeUse;
    use nodeplug_kube::migration::Stage;
    use serde_json::json;

    use super::*;
    use crate::doctor::facts::csinode_with_drivers;

    const EBS: InTreePlugin = InTreePlugin::AwsEbs;

    fn ebs_findings(stage: Stage, drivers: &[&str]) -> Vec<String> {
        let controller = Controller::for_release(34).with_stage(EBS, stage);
        let used = VolumeUse {
            pod: "a".into(),
            node: "n".into(),
            volume: "v".into(),
            source: Source::InTree(EBS),
        };
        let node = NodeFacts {
            csinode: Ok(Some(csinode_with_drivers(drivers))),
            volume_uses: Ok(vec![used]),
            ..NodeFacts::empty("n")
        };

        let mut report = Report::default();
        check_migrated(&node, &controller, &mut report);
        report.finding_summaries()
    }

    #[test]
    fn a_migrated_volume_needs_its_driver() {
        assert_eq!(
            ebs_findings(Stage::Complete, &[]),
            ["migrated-without-driver n"]
        );
        assert_eq!(ebs_findings(Stage::Complete, &[EBS.driver()]), [""; 0]);
    }

    #[test]
    fn a_volume_that_stays_in_tree_needs_no_driver() {
        assert_eq!(ebs_findings(Stage::Off, &[]), [""; 0]);
    }

    #[test]
    fn a_volume_listed_by_its_in_tree_name_is_a_warning_once_its_plugin_is_migrated() {
        let findings = |stage, volume: &str| {
            let node = json!({"metadata": {"name": "n"}, "status": {"volumesInUse": [volume]}});
            let controller = Controller::for_release(34).with_stage(EBS, stage);
            let mut report = Report::default();
            let mut facts = NodeFacts::empty("n");
            facts.node = Ok(serde_json::from_value(node).unwrap());
            check_drained(&facts, &controller, &mut report);
            report.finding_summaries()
        };
        let in_tree_name = "kubernetes.io/aws-ebs/aws://a/vol-1";

        assert_eq!(
            findings(Stage::Complete, in_tree_name),
            ["migrated-without-drain n"]
        );
        assert_eq!(findings(Stage::Off, in_tree_name), [""; 0]);
        assert_eq!(
            findings(Stage::Complete, "kubernetes.io/csi/ebs.csi.aws.com^vol-1"),
            [""; 0]
        );
    }
}
