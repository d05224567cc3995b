use nodeplug_diagnose::doctor::{Report, Severity, count};

use crate::terminal::output::{BAD, GOOD, QUIET, WARN, paint, paragraph};

const SHOWN_OF_A_KIND: usize = 10;

pub(crate) fn render(report: &Report) -> String {
    let mut text = match (&report.root, &report.node) {
        (Some(root), Some(node)) => format!("Node {node}, kubelet root {root}\n"),
        (Some(root), None) => format!("Kubelet root {root}\n"),
        (None, _) => format!("Cluster of {}\n", count(report.nodes.unwrap_or(0), "node")),
    };
    if !report.healthy.is_empty() {
        text += "\n";
    }
    for plugin in &report.healthy {
        text += &format!(
            "{} {:<13} {}\n",
            paint(GOOD, "healthy"),
            plugin.kind,
            plugin.name
        );
    }
    for findings in report.findings.chunk_by(|a, b| a.code == b.code) {
        for finding in findings.iter().take(SHOWN_OF_A_KIND) {
            let (style, word) = if finding.severity == Severity::Error {
                (BAD, "error")
            } else {
                (WARN, "warning")
            };
            text += &format!(
                "\n{}\n",
                paint(style.bold(), &format!("{word}: {}", finding.code))
            );
            text += &[
                ("  what: ", &finding.subject),
                ("   why: ", &finding.message),
                ("   fix: ", &finding.fix),
            ]
            .map(|(label, line)| paragraph(&paint(QUIET, label), line))
            .concat();
        }
        if let [first, .., _] = findings
            && findings.len() > SHOWN_OF_A_KIND
        {
            text += &format!(
                "\nand {} more {}, which -o json lists\n",
                findings.len() - SHOWN_OF_A_KIND,
                first.code
            );
        }
    }
    text += "\n";
    for skipped in report.skipped.iter().take(SHOWN_OF_A_KIND) {
        text += &paragraph(
            &paint(QUIET, "skipped: "),
            &format!("{}: {}", skipped.subject, skipped.reason),
        );
    }
    if report.skipped.len() > SHOWN_OF_A_KIND {
        text += &format!(
            "and {} more skipped, which -o json lists\n",
            report.skipped.len() - SHOWN_OF_A_KIND
        );
    }
    let errors = report
        .findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count();
    let verdict = match report.findings.len() {
        0 => paint(
            if report.locked_out { WARN } else { GOOD },
            "No problem found",
        ),
        all => format!(
            "{}, {}",
            count(errors, "error"),
            count(all - errors, "warning")
        ),
    };
    let gaps = if report.skipped.is_empty() {
        String::new()
    } else {
        format!("; {} skipped", count(report.skipped.len(), "check"))
    };
    format!("{text}{verdict}{gaps}.\n")
}
