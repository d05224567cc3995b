//! Formats the report of `nodeplug check` as text.

use nodeplug::csi;
use nodeplug_check::{Case, CheckedPlugin, Report, Verdict};

use crate::terminal::output::{DIMMED, ERROR, SUCCESS, WARN, paint, paragraph};

/// The width of the name column: the longest case name plus a space.
const NAME_WIDTH: usize = 17;

pub(super) fn report(report: &Report) -> String {
    let mut sections = vec![render_cases(report, None)];
    for plugin in report.plugins() {
        let (plugin_type, name) = (plugin.plugin_type(), plugin.name());
        let cases = render_cases(report, Some(plugin));
        sections.push(format!("{plugin_type} {name}\n\n{cases}"));
    }

    if !report.output().is_empty() {
        let lines = report.output().iter().map(|line| format!("  {line}\n"));
        sections.push(format!(
            "The plugin's last output:\n{}",
            lines.collect::<String>()
        ));
    }

    sections.push(render_summary(report));
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn render_cases(report: &Report, plugin: Option<&CheckedPlugin>) -> String {
    let cases = report.cases().iter().filter(|case| case.plugin() == plugin);
    cases.map(render_case).collect()
}

fn render_case(case: &Case) -> String {
    let verdict = match case.verdict() {
        Verdict::Pass => paint(SUCCESS, "pass"),
        Verdict::Warn => paint(WARN, "warn"),
        Verdict::Skip => paint(WARN, "skip"),
        _ => paint(ERROR, "FAIL"),
    };
    let mut text = paragraph(
        &format!("{verdict} {:<NAME_WIDTH$}", case.name()),
        &render_observation(case),
    );

    if matches!(case.verdict(), Verdict::Warn | Verdict::Fail) {
        // Pad the label to the width of the verdict and name columns, so that the explanation lines
        // up with the observation above it.
        let label = format!("{:>width$}", "why: ", width = "pass ".len() + NAME_WIDTH);
        text += &paragraph(&paint(DIMMED, &label), case.why());
    }
    text
}

/// Returns the case's observation, followed by the affected kubelet versions and by "(allowed)" if
/// `--allow` names the case.
pub(super) fn render_observation(case: &Case) -> String {
    let mut text = case.seen().to_owned();
    if let Some(kubelets) = case.kubelets() {
        text += &format!(" (kubelets {kubelets})");
    }
    if case.is_allowed() {
        text += " (allowed)";
    }
    text
}

fn render_summary(report: &Report) -> String {
    let cases = || report.cases().iter();
    let count = |verdict| cases().filter(|case| case.verdict() == verdict).count();

    let [passed, warned, failed] = [Verdict::Pass, Verdict::Warn, Verdict::Fail].map(count);
    let mut text = format!("{passed} passed, {warned} warned, {failed} failed");
    if let skipped @ 1.. = count(Verdict::Skip) {
        text += &format!(", {skipped} skipped");
    }
    text += &format!(
        ".\nThese results apply to kubelets {}.\n",
        report.kubelets()
    );

    let is_csi_driver = |plugin: &CheckedPlugin| plugin.plugin_type() == csi::PLUGIN_TYPE;
    let has_tested_volume = cases().any(|case| case.name().starts_with("volume-"));
    if report.plugins().iter().any(is_csi_driver) && !has_tested_volume {
        text += "No volume was mounted. To test with a real volume, add --volumes.\n";
    }
    text
}
