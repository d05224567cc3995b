//! Renders the report of `migration status` as text.

use nodeplug_ops::migration::{Breakage, PluginReport, Report, Risk, Upgrade};

use crate::terminal::output::{self, ERROR, SUCCESS, WARN, format_count, paint, paragraph};

/// The maximum number of pods or nodes in one list of the text output. JSON output has no limit.
const MAX_ROWS: usize = 20;

pub(super) fn report(report: &Report<'_>) -> String {
    let mut sections = Vec::new();
    let used_plugins: Vec<_> = report
        .plugins
        .iter()
        .filter(|plugin| plugin.is_used)
        .collect();
    if !used_plugins.is_empty() {
        sections.push(render_counts(&used_plugins));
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
        sections.push(
            labelled_paragraph(ERROR, "At risk.", &text) + &render_pods(&plugin.pods_at_risk),
        );
    }
    for plugin in &report.removed_plugins {
        let (name, release, advice) = (plugin.plugin, &plugin.removed_in, &plugin.advice);
        let volumes = format_count(plugin.volumes, "PV");
        let text = format!("{name} has {volumes} here, and is removed in {release}; {advice}.");
        sections.push(match &plugin.pods_at_risk[..] {
            [] => labelled_paragraph(WARN, "Warning.", &text),
            risks => labelled_paragraph(ERROR, "At risk.", &text) + &render_pods(risks),
        });
    }
    sections.extend(render_undrained_volumes(report));

    if !report.has_risks() {
        let remark = if used_plugins.is_empty() {
            ""
        } else {
            "The columns count nodes. A driver may be missing where no pod needs it."
        };
        sections.push(labelled_paragraph(SUCCESS, "No pod is at risk.", remark));
    }
    sections.extend(report.upgrade.iter().flat_map(render_upgrade));
    sections.join("\n")
}

fn labelled_paragraph(style: anstyle::Style, label: &str, text: &str) -> String {
    paragraph("", format!("{} {text}", paint(style, label)).trim_end())
}

fn render_counts(plugins: &[&PluginReport<'_>]) -> String {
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

fn render_pods(risks: &[Risk<'_>]) -> String {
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

fn render_undrained_volumes(report: &Report<'_>) -> Option<String> {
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
    Some(
        labelled_paragraph(WARN, "Warning.", text)
            + &table
            + &truncation_note(report.undrained.len()),
    )
}

fn render_upgrade(upgrade: &Upgrade<'_>) -> Vec<String> {
    let release = &upgrade.to;
    let mut sections: Vec<_> = upgrade
        .breaks
        .iter()
        .map(|entry| render_breakage(release, entry))
        .collect();

    for (driver, nodes) in &upgrade.nodes_without_driver {
        let (count, first) = (
            format_count(nodes.len(), "node"),
            nodes.first().unwrap_or(&""),
        );
        let text = format!(
            "{driver} is missing on {count}, such as {first}. Install it on every node to which a \
             drain may move the pods that need it."
        );
        sections.push(labelled_paragraph(WARN, "Warning.", &text));
    }
    if !upgrade.breaks_anything() {
        let verdict = format!("An upgrade to {release} breaks no in-tree volume that was checked.");
        let remark = "The check covers all PVs, all StorageClasses, and the inline volumes of \
                      scheduled pods.";
        sections.push(labelled_paragraph(SUCCESS, &verdict, remark));
    }
    sections
}

fn render_breakage(release: &str, entry: &Breakage<'_>) -> String {
    let heading = format!("{}: {}.", entry.plugin, entry.advice);
    let mut text = labelled_paragraph(ERROR, &format!("Breaks in {release}."), &heading);

    if entry.volumes > 0 {
        text += &format!(
            "{} would not be mountable on any node.\n",
            format_count(entry.volumes, "PV")
        );
    }
    if !entry.storage_classes.is_empty() {
        let names = entry.storage_classes.join(", ");
        text += &paragraph(
            "",
            &format!("These StorageClasses would fail to provision volumes: {names}"),
        );
    }
    if !entry.pods.is_empty() {
        text += &render_pods(&entry.pods);
    }
    text
}
