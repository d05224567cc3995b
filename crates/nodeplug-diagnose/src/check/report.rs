//! What `check` has seen. Cases and JSON keys may be added, but never removed.

use std::fmt::Display;

use nodeplug_wire::text::printable;
use serde::Serialize;

/// The cases that were run on a plugin, each with its verdict.
///
/// It serializes to the JSON of `nodeplug check`. Text that came from the plugin is escaped, so it
/// is safe to print.
///
/// ```
/// use nodeplug_diagnose::check::Report;
///
/// fn assert_conforms(report: &Report) {
///     assert!(!report.has_failure(), "its last output: {:?}", report.output());
/// }
/// ```
#[derive(Debug, Clone, Default, Serialize)]
pub struct Report {
    #[serde(rename = "type")]
    plugin_type: Option<String>,
    #[serde(rename = "name")]
    plugin_name: Option<String>,
    cases: Vec<Case>,
    output: Vec<String>,
}

impl Report {
    /// The type that the plugin gave, unless it never made itself known.
    pub fn plugin_type(&self) -> Option<&str> {
        self.plugin_type.as_deref()
    }

    /// The name that the plugin gave, unless it never made itself known.
    pub fn plugin_name(&self) -> Option<&str> {
        self.plugin_name.as_deref()
    }

    /// The cases in the order in which they ran. Those that disturb a registered plugin are left
    /// out for a plugin that a kubelet would not register.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// The last lines that the plugin wrote, if it exited by itself or never made itself known.
    pub fn output(&self) -> &[String] {
        &self.output
    }

    /// Whether any case has [failed](Verdict::Fail).
    pub fn has_failure(&self) -> bool {
        self.cases.iter().any(|case| case.verdict == Verdict::Fail)
    }

    pub(super) fn set_plugin(&mut self, plugin_type: &str, name: &str) {
        self.plugin_type = Some(printable(plugin_type));
        self.plugin_name = Some(printable(name));
    }

    pub(super) fn set_output(&mut self, printable_lines: Vec<String>) {
        self.output = printable_lines;
    }

    pub(super) fn record(&mut self, case: Definition, observation: Observation) {
        self.cases.push(Case {
            name: case.name,
            verdict: observation.verdict,
            seen: printable(&observation.seen),
            why: case.why,
        });
    }
}

/// One case that was run.
///
/// ```
/// use nodeplug_diagnose::check::Case;
///
/// fn print(case: &Case) {
///     println!("{:?} {}: {}", case.verdict(), case.name(), case.seen());
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Case {
    name: &'static str,
    #[serde(rename = "result")]
    verdict: Verdict,
    seen: String,
    why: &'static str,
}

impl Case {
    /// The case's stable name, such as `kubelet-restart`.
    pub fn name(&self) -> &str {
        self.name
    }

    /// How the plugin did.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// What the plugin was seen to do. The wording is for people, and may change.
    pub fn seen(&self) -> &str {
        &self.seen
    }

    /// What on a real node makes the case matter.
    pub fn why(&self) -> &str {
        self.why
    }
}

/// How a plugin did in a [`Case`].
///
/// ```
/// use nodeplug_diagnose::check::{Report, Verdict};
///
/// fn passes_without_warnings(report: &Report) -> bool {
///     report.cases().iter().all(|case| case.verdict() == Verdict::Pass)
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It did what the kubelet needs.
    Pass,
    /// It works in ordinary operation, but not after a rarer event or with an older kubelet.
    Warn,
    /// It breaks against a real kubelet in ordinary operation.
    Fail,
}

/// The part of a [`Case`] that is known before it runs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Definition {
    pub(super) name: &'static str,
    pub(super) why: &'static str,
}

/// The part of a [`Case`] that comes from running it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Observation {
    pub(super) verdict: Verdict,
    seen: String,
}

impl Observation {
    pub(super) fn new(verdict: Verdict, seen: impl Display) -> Self {
        Self {
            verdict,
            seen: seen.to_string(),
        }
    }

    pub(super) fn pass(seen: impl Display) -> Self {
        Self::new(Verdict::Pass, seen)
    }

    pub(super) fn warn(seen: impl Display) -> Self {
        Self::new(Verdict::Warn, seen)
    }

    pub(super) fn fail(seen: impl Display) -> Self {
        Self::new(Verdict::Fail, seen)
    }
}
