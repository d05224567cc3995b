//! Renders the report of `doctor` as human-readable text.

use nodeplug_ops::doctor::{Finding, Link, LinkState, Report, Severity, Skipped, Unconfirmed};

use super::wrap;
use crate::terminal::output::{BAD, GOOD, QUIET, WARN, counted, paint};

/// The maximum number of findings to show for each code, and of skipped checks. The JSON output has
/// all of them.
const SHOWN_OF_A_KIND: usize = 10;
const SHOWN_NODES: usize = 5;
const UNCONFIRMED: &str = "unconfirmed";

/// A finding as it is displayed. In a cluster report, it may represent the same finding on several
/// nodes.
struct Entry<'a> {
    finding: &'a Finding,
    nodes: Vec<&'a str>,
}

pub(super) fn render(report: &Report) -> String {
    let mut text = wrap::prose("", &heading(report));
    for links in report.chain.chunk_by(|a, b| a.of == b.of) {
        text += &chain(links, report);
    }
    text += &plugins(report);

    let entries = entries(report);
    for entries in entries.chunk_by(|a, b| a.finding.code == b.finding.code) {
        text += &entries_of_one_code(entries);
    }

    text += "\n";
    text += &skipped_checks(&report.skipped);
    text += &summary(report, &entries);
    text
}

fn heading(report: &Report) -> String {
    let subject = match (&report.pod, &report.node, &report.root) {
        (Some(pod), Some(node), _) => format!("Pod {pod} on node {node}"),
        (Some(pod), None, _) => format!("Pod {pod}, which is not scheduled"),
        (None, Some(node), _) => format!("Node {node}"),
        (None, None, Some(root)) => return format!("Kubelet root {root}"),
        (None, None, None) => format!(
            "Cluster of {}",
            counted(report.node_count.unwrap_or(0), "node")
        ),
    };
    match &report.root {
        Some(root) => format!("{subject}, kubelet root {root}"),
        None => subject,
    }
}

fn chain(links: &[Link], report: &Report) -> String {
    let mut text = String::from("\n");
    text += &wrap::prose("", links.first().map_or("", |link| &link.of));
    for link in links {
        let is_error = |finding: &Finding| finding.code == link.text && finding.is_error();
        let state = match link.state {
            LinkState::Ok => paint(GOOD, "ok  "),
            LinkState::Broken if report.findings.iter().any(is_error) => paint(BAD.bold(), "FAIL"),
            LinkState::Broken => paint(WARN, "warn"),
            LinkState::Unknown => paint(WARN, "?   "),
        };
        text += &wrap::prose(&format!("  {state} {:<15} ", link.name), &link.text);
    }
    text
}

fn plugins(report: &Report) -> String {
    let mut text = String::new();
    let width = if report.unconfirmed.is_empty() {
        0
    } else {
        UNCONFIRMED.len()
    };

    // List the healthy plugins only if facts were collected on the node. Otherwise the dependency
    // chains, which are printed above, already show which plugins are healthy.
    if report.root.is_some() {
        let label = paint(GOOD, &format!("{:<width$}", "healthy"));
        for plugin in &report.healthy {
            text += &format!("{label} {:<13} {}\n", plugin.plugin_type, plugin.name);
        }
    }

    let label = paint(WARN, UNCONFIRMED);
    for Unconfirmed { plugin, reason } in &report.unconfirmed {
        text += &format!("{label} {:<13} {}\n", plugin.plugin_type, plugin.name);
        text += &wrap::prose(&" ".repeat(width + 1), reason);
    }

    if text.is_empty() {
        text
    } else {
        format!("\n{text}")
    }
}

/// Returns the entries to display. Findings that another finding explains are omitted, and findings
/// that several nodes share are merged.
fn entries(report: &Report) -> Vec<Entry<'_>> {
    let mut entries = Vec::<Entry<'_>>::new();
    for finding in report
        .findings
        .iter()
        .filter(|finding| finding.cause.is_none())
    {
        let is_same = |entry: &&mut Entry<'_>| {
            let first = entry.finding;
            first.is_about_one_node
                && (first.code, &first.plugin) == (finding.code, &finding.plugin)
        };

        if finding.is_about_one_node
            && let Some(entry) = entries.iter_mut().find(is_same)
        {
            entry.nodes.push(&finding.subject);
        } else if finding.is_about_one_node {
            entries.push(Entry {
                finding,
                nodes: vec![&finding.subject],
            });
        } else {
            let nodes = finding.nodes.iter().map(String::as_str).collect();
            entries.push(Entry { finding, nodes });
        }
    }
    entries
}

fn entries_of_one_code(entries: &[Entry<'_>]) -> String {
    let mut text = String::new();
    for entry in entries.iter().take(SHOWN_OF_A_KIND) {
        text += &one_entry(entry);
    }

    if let Some(first_hidden) = entries.get(SHOWN_OF_A_KIND) {
        let hidden = entries.len() - SHOWN_OF_A_KIND;
        let code = first_hidden.finding.code;
        text += &format!("\nand {hidden} more {code}; use -o json to list them\n");
    }
    text
}

fn one_entry(Entry { finding, nodes }: &Entry<'_>) -> String {
    let code = finding.code;
    let title = match finding.severity {
        Severity::Error => paint(BAD.bold(), &format!("error: {code}")),
        Severity::Warning => paint(WARN.bold(), &format!("warning: {code}")),
    };

    let mut text = format!("\n{title}\n");
    if nodes.first() != Some(&finding.subject.as_str()) {
        text += &wrap::prose(&paint(QUIET, "  what: "), &finding.subject);
    }
    if !nodes.is_empty() {
        text += &wrap::prose(&paint(QUIET, " where: "), &node_list(nodes));
    }
    text += &wrap::prose(&paint(QUIET, "   why: "), &finding.message);

    let mut label = "  seen: ";
    for line in &finding.evidence {
        text += &wrap::quotation(&paint(QUIET, label), line);
        label = "        ";
    }
    text += &wrap::prose(&paint(QUIET, "   fix: "), &finding.fix.advice);
    if let Some(command) = &finding.fix.command {
        text += &wrap::command(label.len(), command);
    }
    text
}

fn node_list(nodes: &[&str]) -> String {
    let shown = nodes[..nodes.len().min(SHOWN_NODES)].join(", ");
    match nodes.len() {
        1 => shown,
        count @ ..=SHOWN_NODES => format!("{count} nodes: {shown}. On the first node:"),
        count => format!("{count} nodes: {shown} and more. On the first node:"),
    }
}

fn skipped_checks(checks: &[Skipped]) -> String {
    let mut text = String::new();
    for check in checks.iter().take(SHOWN_OF_A_KIND) {
        let line = format!("{}: {}", check.subject, check.reason);
        text += &wrap::prose(&paint(QUIET, "skipped: "), &line);
    }

    if checks.len() > SHOWN_OF_A_KIND {
        let hidden = checks.len() - SHOWN_OF_A_KIND;
        text += &format!("and {hidden} more skipped; use -o json to list them\n");
    }
    text
}

/// Returns the last line. It says "No problem found" only if nothing was skipped or unconfirmed.
fn summary(report: &Report, entries: &[Entry<'_>]) -> String {
    let mut gaps = Vec::new();
    if !report.unconfirmed.is_empty() {
        gaps.push(format!(
            "{} unconfirmed",
            counted(report.unconfirmed.len(), "plugin")
        ));
    }
    if !report.skipped.is_empty() {
        gaps.push(format!(
            "{} skipped",
            counted(report.skipped.len(), "check")
        ));
    }
    let gaps = gaps.join(", ");

    let errors = entries
        .iter()
        .filter(|entry| entry.finding.is_error())
        .count();
    let counts = format!(
        "{}, {}",
        counted(errors, "error"),
        counted(entries.len() - errors, "warning")
    );
    match (entries.is_empty(), gaps.is_empty()) {
        (true, true) => format!("{}.\n", paint(GOOD, "No problem found")),
        (true, false) => format!("{}: no findings, but {gaps}.\n", paint(WARN, "Incomplete")),
        (false, true) => format!("{counts}.\n"),
        (false, false) => format!("{counts}; {gaps}.\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_cluster_report_only_a_node_is_printed_as_a_place() {
        let mut about_node = Finding::warning("missing-unlike-peers", "worker-1", "", "");
        about_node.is_about_one_node = true;
        let mut report = Report::default();
        report.node_count = Some(2);
        report.findings = vec![
            about_node,
            Finding::warning("pod-stuck", "shop/web", "", ""),
        ];

        let nodes = entries(&report).into_iter().map(|entry| entry.nodes);

        assert_eq!(Vec::from_iter(nodes), [vec!["worker-1"], vec![]]);
    }
}
