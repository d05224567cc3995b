//! The report of `doctor` as text for people.

use nodeplug_diagnose::doctor::{Finding, Report, Severity, Skipped};

use super::fold;
use crate::terminal::output::{BAD, GOOD, QUIET, WARN, paint};

/// How many findings of one code to show, and how many skipped checks. JSON has them all.
const SHOWN_OF_A_KIND: usize = 10;
const UNCONFIRMED: &str = "unconfirmed";

pub(super) fn render(report: &Report) -> String {
    let mut text = heading(report);
    text += &plugins(report);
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

fn plugins(report: &Report) -> String {
    let mut text = String::new();
    let width = if report.unconfirmed().is_empty() {
        0
    } else {
        UNCONFIRMED.len()
    };
    let label = paint(GOOD, &format!("{:<width$}", "healthy"));
    for plugin in report.healthy() {
        text += &format!("{label} {:<13} {}\n", plugin.plugin_type(), plugin.name());
    }

    let label = paint(WARN, UNCONFIRMED);
    for plugin in report.unconfirmed() {
        text += &format!("{label} {:<13} {}\n", plugin.plugin_type(), plugin.name());
        let reason = format!("It answers, but {}.", plugin.reason());
        text += &fold::prose(&" ".repeat(width + 1), &reason);
    }

    if text.is_empty() {
        text
    } else {
        format!("\n{text}")
    }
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

/// Gives an all-clear only if everything was seen.
fn summary(report: &Report) -> String {
    let mut gaps = Vec::new();
    if !report.unconfirmed().is_empty() {
        gaps.push(format!(
            "{} unconfirmed",
            count(report.unconfirmed().len(), "plugin")
        ));
    }
    if !report.skipped().is_empty() {
        gaps.push(format!(
            "{} skipped",
            count(report.skipped().len(), "check")
        ));
    }
    let gaps = gaps.join(", ");

    let findings = report.findings();
    let errors = findings
        .iter()
        .filter(|finding| finding.severity() == Severity::Error)
        .count();
    let counts = format!(
        "{}, {}",
        count(errors, "error"),
        count(findings.len() - errors, "warning")
    );
    match (findings.is_empty(), gaps.is_empty()) {
        (true, true) => format!("{}.\n", paint(GOOD, "No problem found")),
        (true, false) => format!(
            "{}: no finding, but {gaps}.\n",
            paint(WARN, "Not all was seen")
        ),
        (false, true) => format!("{counts}.\n"),
        (false, false) => format!("{counts}; {gaps}.\n"),
    }
}

/// A number with its noun: "1 error", "2 errors".
fn count(number: usize, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ => format!("{number} {noun}s"),
    }
}
