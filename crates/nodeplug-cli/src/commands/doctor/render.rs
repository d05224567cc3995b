//! Renders the report of `doctor` as human-readable text.

use nodeplug_ops::doctor::{Finding, Link, LinkState, Report, Severity, Skipped, Unconfirmed};

use super::wrap;
use crate::terminal::output::{DIMMED, ERROR, SUCCESS, WARN, format_count, paint};

/// The maximum number of findings to show for each code. The same limit applies to skipped checks.
/// The JSON output has no limit.
const MAX_SHOWN_PER_KIND: usize = 10;
const MAX_SHOWN_NODES: usize = 5;
const MAX_SHOWN_AFFECTED: usize = 20;
const UNCONFIRMED: &str = "unconfirmed";

/// A finding as it is displayed. In a cluster report, it may represent the same finding on several
/// nodes.
struct Entry<'a> {
    finding: &'a Finding,
    nodes: Vec<&'a str>,
}

pub(super) fn render(report: &Report) -> String {
    let mut text = wrap::prose("", &render_heading(report));
    for links in report.chain.chunk_by(|a, b| a.of == b.of) {
        text += &render_chain(links, report);
    }
    text += &render_plugins(report);

    let entries = collect_entries(report);
    for entries in entries.chunk_by(|a, b| a.finding.code == b.finding.code) {
        text += &render_entries_with_same_code(entries);
    }

    text += "\n";
    text += &render_skipped_checks(&report.skipped);
    text += &render_summary(report, &entries);
    text
}

fn render_heading(report: &Report) -> String {
    let subject = match (&report.pod, &report.node, &report.root) {
        (Some(pod), Some(node), _) => format!("Pod {pod} on node {node}"),
        (Some(pod), None, _) => format!("Pod {pod}, which is not scheduled"),
        (None, Some(node), _) => format!("Node {node}"),
        (None, None, Some(root)) if report.is_nodeplug_root => {
            return format!("nodeplug root {root}");
        }
        (None, None, Some(root)) => return format!("Kubelet root {root}"),
        (None, None, None) => report.title.clone().unwrap_or_default(),
    };
    match &report.root {
        Some(root) => format!("{subject}, kubelet root {root}"),
        None => subject,
    }
}

fn render_chain(links: &[Link], report: &Report) -> String {
    let mut text = String::from("\n");
    text += &wrap::prose("", links.first().map_or("", |link| &link.of));
    for link in links {
        let is_error = |finding: &Finding| finding.code == link.text && finding.is_error();
        let state = match link.state {
            LinkState::Ok => paint(SUCCESS, "ok  "),
            LinkState::Broken if report.findings.iter().any(is_error) => {
                paint(ERROR.bold(), "FAIL")
            }
            LinkState::Broken => paint(WARN, "warn"),
            LinkState::Unknown => paint(WARN, "?   "),
        };
        text += &wrap::prose(&format!("  {state} {:<15} ", link.name), &link.text);
    }
    text
}

fn render_plugins(report: &Report) -> String {
    let mut text = String::new();
    let width = if report.unconfirmed.is_empty() {
        0
    } else {
        UNCONFIRMED.len()
    };

    // List the healthy plugins only if facts were collected on the node. Otherwise the dependency
    // chains, which are printed above, already show which plugins are healthy.
    if report.root.is_some() {
        let label = paint(SUCCESS, &format!("{:<width$}", "healthy"));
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
fn collect_entries(report: &Report) -> Vec<Entry<'_>> {
    let mut entries = Vec::<Entry<'_>>::new();
    for finding in report
        .findings
        .iter()
        .filter(|finding| finding.cause.is_none())
    {
        let is_same_problem = |entry: &&mut Entry<'_>| {
            let first = entry.finding;
            first.is_about_one_node
                && (first.code, &first.plugin) == (finding.code, &finding.plugin)
        };

        if finding.is_about_one_node
            && let Some(entry) = entries.iter_mut().find(is_same_problem)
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

fn render_entries_with_same_code(entries: &[Entry<'_>]) -> String {
    let mut text = String::new();
    // A list of stuck objects is shown in full.
    let with_objects = entries
        .iter()
        .filter(|it| !it.finding.affects.is_empty())
        .count();
    let shown = MAX_SHOWN_PER_KIND.max(with_objects);
    for entry in entries.iter().take(shown) {
        text += &render_entry(entry);
    }

    if let Some(first_hidden) = entries.get(shown) {
        let hidden = entries.len() - shown;
        let code = first_hidden.finding.code;
        text += &format!("\nand {hidden} more {code}; use -o json to list them\n");
    }
    text
}

fn render_entry(Entry { finding, nodes }: &Entry<'_>) -> String {
    let code = finding.code;
    let title = match finding.severity {
        Severity::Error => paint(ERROR.bold(), &format!("error: {code}")),
        Severity::Warning => paint(WARN.bold(), &format!("warning: {code}")),
    };

    let mut text = format!("\n{title}\n");
    if nodes.first() != Some(&finding.subject.as_str()) {
        text += &wrap::prose(&paint(DIMMED, "  what: "), &finding.subject);
    }
    if !nodes.is_empty() {
        text += &wrap::prose(&paint(DIMMED, " where: "), &render_node_list(nodes));
    }
    let mut label = "   for: ";
    for object in finding.affects.iter().take(MAX_SHOWN_AFFECTED) {
        text += &wrap::prose(&paint(DIMMED, label), object);
        label = "        ";
    }
    if let Some(hidden @ 1..) = finding.affects.len().checked_sub(MAX_SHOWN_AFFECTED) {
        text += &format!("{label}and {hidden} more; use -o json to list them\n");
    }
    if let Some(stall) = &finding.stall {
        text += &wrap::prose(&paint(DIMMED, " stage: "), &stall.to_string());
    }
    text += &wrap::prose(&paint(DIMMED, "   why: "), &finding.message);

    let mut label = "  seen: ";
    for line in &finding.evidence {
        text += &wrap::quotation(&paint(DIMMED, label), line);
        label = "        ";
    }
    text += &wrap::prose(&paint(DIMMED, "   fix: "), &finding.fix.advice);
    if let Some(command) = &finding.fix.command {
        text += &wrap::command(label.len(), command);
    }
    text
}

fn render_node_list(nodes: &[&str]) -> String {
    let shown = nodes[..nodes.len().min(MAX_SHOWN_NODES)].join(", ");
    match nodes.len() {
        1 => shown,
        count @ ..=MAX_SHOWN_NODES => format!("{count} nodes: {shown}. On the first node:"),
        count => format!("{count} nodes: {shown} and more. On the first node:"),
    }
}

fn render_skipped_checks(checks: &[Skipped]) -> String {
    let mut text = String::new();
    for check in checks.iter().take(MAX_SHOWN_PER_KIND) {
        let line = format!("{}: {}", check.subject, check.reason);
        text += &wrap::prose(&paint(DIMMED, "skipped: "), &line);
    }

    if checks.len() > MAX_SHOWN_PER_KIND {
        let hidden = checks.len() - MAX_SHOWN_PER_KIND;
        text += &format!("and {hidden} more skipped; use -o json to list them\n");
    }
    text
}

/// Returns the last line. It says "No problem found" only if nothing was skipped or unconfirmed.
fn render_summary(report: &Report, entries: &[Entry<'_>]) -> String {
    let mut gaps = Vec::new();
    if !report.unconfirmed.is_empty() {
        gaps.push(format!(
            "{} unconfirmed",
            format_count(report.unconfirmed.len(), "plugin")
        ));
    }
    if !report.skipped.is_empty() {
        gaps.push(format!(
            "{} skipped",
            format_count(report.skipped.len(), "check")
        ));
    }
    let gaps = gaps.join(", ");

    let errors = entries
        .iter()
        .filter(|entry| entry.finding.is_error())
        .count();
    let counts = format!(
        "{}, {}",
        format_count(errors, "error"),
        format_count(entries.len() - errors, "warning")
    );
    match (entries.is_empty(), gaps.is_empty()) {
        (true, true) => format!("{}.\n", paint(SUCCESS, "No problem found")),
        (true, false) => format!("{}: no findings, but {gaps}.\n", paint(WARN, "Incomplete")),
        (false, true) => format!("{counts}.\n"),
        (false, false) => format!("{counts}; {gaps}.\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_report_lists_a_subject_as_a_node_only_if_it_is_one() {
        let mut about_node = Finding::warning("missing-unlike-peers", "worker-1", "", "");
        about_node.is_about_one_node = true;
        let mut report = Report::default();
        report.node_count = Some(2);
        report.findings = vec![
            about_node,
            Finding::warning("pod-stuck", "shop/web", "", ""),
        ];

        let nodes = collect_entries(&report)
            .into_iter()
            .map(|entry| entry.nodes);

        assert_eq!(Vec::from_iter(nodes), [vec!["worker-1"], vec![]]);
    }
}
