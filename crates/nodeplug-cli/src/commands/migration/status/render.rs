//! Renders the report of `migration status` as text.

use nodeplug_ops::migration::{Break, PluginReport, Report, Risk, Upgrade};

use crate::terminal::output::{self, BAD, GOOD, WARN, counted, paint, paragraph};

/// The maximum number of pods or nodes in one list of the text output. JSON output has no limit.
const MAX_ROWS: usize = 20;

pub(super) fn report(report: &Report<'_>) -> String {
    let mut sections = Vec::new();
    let used: Vec<_> = report
        .plugins
        .iter()
        .filter(|plugin| plugin.is_used)
        .collect();
    if !used.is_empty() {
        sections.push(counts(&used));
    } else if report.removed_plugins.is_empty() {
        sections.push("No volume uses a migratable or removed in-tree plugin.\n".into());
    }

    for plugin in report
        .plugins
        .iter()
        .filter(|plugin| !plugin.pods_at_risk.is_empty())
    {
        let driver = plugin.driver;
        let text =
            format!("These pods need {driver}. Run `nodeplug migration route` for the cause:");
        sections.push(labelled(BAD, "At risk.", &text) + &pods(&plugin.pods_at_risk));
    }
    for plugin in &report.removed_plugins {
        let (name, release, advice) = (plugin.plugin, &plugin.removed_in, &plugin.advice);
        let volumes = counted(plugin.volumes, "PV");
        let text = format!("{name} has {volumes} here, and is removed in {release}; {advice}.");
        sections.push(match &plugin.pods_at_risk[..] {
            [] => labelled(WARN, "Warning.", &text),
            risks => labelled(BAD, "At risk.", &text) + &pods(risks),
        });
    }
    sections.extend(undrained(report));

    if !report.has_risks() {
        let remark = if used.is_empty() {
            ""
        } else {
            "The columns count nodes. A driver may be missing where no pod needs it."
        };
        sections.push(labelled(GOOD, "No pod is at risk.", remark));
    }
    sections.extend(report.upgrade.iter().flat_map(upgrade));
    sections.join("\n")
}

fn labelled(style: anstyle::Style, label: &str, text: &str) -> String {
    paragraph("", format!("{} {text}", paint(style, label)).trim_end())
}

fn counts(plugins: &[&PluginReport<'_>]) -> String {
    let header = [
        "PLUGIN",
        "CONTROLLER",
        "IN-TREE",
        "MIGRATED",
        "NO DRIVER",
        "UNKNOWN",
        "PVS",
    ];
    let rows = plugins.iter().map(|row| {
        [
            row.plugin.trim_start_matches("kubernetes.io/").to_owned(),
            row.controller.to_owned(),
            row.nodes.in_tree.len().to_string(),
            row.nodes.migrated.len().to_string(),
            row.nodes.driver_missing.len().to_string(),
            row.nodes.unknown.len().to_string(),
            row.volumes.to_string(),
        ]
    });
    output::table(header, rows)
}

fn pods(risks: &[Risk<'_>]) -> String {
    let row = |risk: &Risk<'_>| [risk.pod, risk.node, risk.volume, risk.route].map(String::from);
    let rows = risks.iter().take(MAX_ROWS).map(row);
    output::table(["POD", "NODE", "VOLUME", "ROUTE"], rows) + &truncation_note(risks.len())
}

fn truncation_note(count: usize) -> String {
    match count.checked_sub(MAX_ROWS) {
        Some(hidden @ 1..) => format!("and {hidden} more; use -o json to list them all\n"),
        _ => String::new(),
    }
}

fn undrained(report: &Report<'_>) -> Option<String> {
    if report.undrained.is_empty() {
        return None;
    }
    let text = "These volumes were attached before their plugin was migrated, so CSI can neither \
                unmount nor detach them. Drain each node:";
    let rows = report.undrained.iter().take(MAX_ROWS);
    let rows = rows.map(|entry| {
        [
            entry.node.to_owned(),
            nodeplug_util::text::printable(entry.volume),
        ]
    });
    let table = output::table(["NODE", "VOLUME"], rows);
    Some(labelled(WARN, "Warning.", text) + &table + &truncation_note(report.undrained.len()))
}

fn upgrade(upgrade: &Upgrade<'_>) -> Vec<String> {
    let release = &upgrade.to;
    let mut sections: Vec<_> = upgrade
        .breaks
        .iter()
        .map(|entry| breakage(release, entry))
        .collect();

    for (driver, nodes) in &upgrade.nodes_without_driver {
        let (count, first) = (counted(nodes.len(), "node"), nodes.first().unwrap_or(&""));
        let text = format!(
            "{driver} is missing on {count}, such as {first}. Install it on every node to which a \
             drain may move the pods that need it."
        );
        sections.push(labelled(WARN, "Warning.", &text));
    }
    if !upgrade.breaks_anything() {
        let verdict = format!("An upgrade to {release} breaks no in-tree volume that was checked.");
        let remark = "The check covers all PVs, all StorageClasses, and the inline volumes of \
                      scheduled pods.";
        sections.push(labelled(GOOD, &verdict, remark));
    }
    sections
}

fn breakage(release: &str, entry: &Break<'_>) -> String {
    let heading = format!("{}: {}.", entry.plugin, entry.advice);
    let mut text = labelled(BAD, &format!("Breaks in {release}."), &heading);

    if entry.volumes > 0 {
        text += &format!(
            "{} could not be mounted on any node.\n",
            counted(entry.volumes, "PV")
        );
    }
    if !entry.storage_classes.is_empty() {
        let names = entry.storage_classes.join(", ");
        text += &paragraph(
            "",
            &format!("These StorageClasses could not provision volumes: {names}"),
        );
    }
    if !entry.pods.is_empty() {
        text += &pods(&entry.pods);
    }
    text
}
