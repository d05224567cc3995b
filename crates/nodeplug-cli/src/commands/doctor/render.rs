//! The report of `doctor` as text for people.

use nodeplug_diagnose::doctor::{Finding, Healthy, Report, Severity, Skipped};

use super::fold;
use crate::terminal::output::{BAD, GOOD, QUIET, WARN, paint};

/// How many findings of one code to show, and how many skipped checks. JSON has them all.
const SHOWN_OF_A_KIND: usize = 10;

pub(super) fn render(report: &Report) -> String {
    let mut text = heading(report);
    text += &healthy_plugins(report.healthy());
    for findings in report.findings().chunk_by(|a, b| a.code() == b.code()) {
        text += &findings_of_one_code(findings);
    }

    text += "\n";
    text += &skipped_checks(report.skipped());
    text += &summary(report);
    text
}

fn heading(report: &Report) -> String {
    match (report.root(), report.node()) {
        (Some(root), Some(node)) => format!("Node {node}, kubelet root {root}\n"),
        (Some(root), None) => format!("Kubelet root {root}\n"),
        (None, _) => {
            let nodes = count(report.node_count().unwrap_or(0), "node");
            format!("Cluster of {nodes}\n")
        }
    }
}

fn healthy_plugins(plugins: &[Healthy]) -> String {
    if plugins.is_empty() {
        return String::new();
    }

    let label = paint(GOOD, "healthy");
    let mut text = String::from("\n");
    for plugin in plugins {
        text += &format!("{label} {:<13} {}\n", plugin.plugin_type(), plugin.name());
    }
    text
}

fn findings_of_one_code(findings: &[Finding]) -> String {
    let mut text = String::new();
    for finding in findings.iter().take(SHOWN_OF_A_KIND) {
        text += &one_finding(finding);
    }

    if let Some(first_hidden) = findings.get(SHOWN_OF_A_KIND) {
        let hidden = findings.len() - SHOWN_OF_A_KIND;
        let code = first_hidden.code();
        text += &format!("\nand {hidden} more {code}, which -o json lists\n");
    }
    text
}

fn one_finding(finding: &Finding) -> String {
    let code = finding.code();
    let title = match finding.severity() {
        Severity::Error => paint(BAD.bold(), &format!("error: {code}")),
        _ => paint(WARN.bold(), &format!("warning: {code}")),
    };

    let mut text = format!("\n{title}\n");
    text += &fold::prose(&paint(QUIET, "  what: "), finding.subject());
    text += &fold::prose(&paint(QUIET, "   why: "), finding.message());
    let mut label = "  seen: ";
    for line in finding.evidence() {
        text += &fold::quotation(&paint(QUIET, label), line);
        label = "        ";
    }
    text += &fold::prose(&paint(QUIET, "   fix: "), finding.advice());
    if let Some(command) = finding.command() {
        text += &fold::command(label.len(), command);
    }
    text
}

fn skipped_checks(checks: &[Skipped]) -> String {
    let mut text = String::new();
    for check in checks.iter().take(SHOWN_OF_A_KIND) {
        let line = format!("{}: {}", check.subject(), check.reason());
        text += &fold::prose(&paint(QUIET, "skipped: "), &line);
    }

    if checks.len() > SHOWN_OF_A_KIND {
        let hidden = checks.len() - SHOWN_OF_A_KIND;
        text += &format!("and {hidden} more skipped, which -o json lists\n");
    }
    text
}

fn summary(report: &Report) -> String {
    let findings = report.findings();
    let verdict = if findings.is_empty() {
        let style = if report.missed_sockets() { WARN } else { GOOD };
        paint(style, "No problem found")
    } else {
        let errors = findings
            .iter()
            .filter(|finding| finding.severity() == Severity::Error)
            .count();
        let warnings = findings.len() - errors;
        format!("{}, {}", count(errors, "error"), count(warnings, "warning"))
    };

    match report.skipped().len() {
        0 => format!("{verdict}.\n"),
        skipped => format!("{verdict}; {} skipped.\n", count(skipped, "check")),
    }
}

/// A number with its noun: "1 error", "2 errors".
fn count(number: usize, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ => format!("{number} {noun}s"),
    }
}
