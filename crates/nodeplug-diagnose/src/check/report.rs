//! What `check` has seen. Cases and JSON keys may be added, but never removed.

use std::fmt::{self, Display};

use nodeplug_wire::text::printable;
use serde::Serialize;

use super::kubelet::Identity;
use super::observation::{Definition, Observation};
use super::selection::Selection;

/// The kubelets whose behaviour the cases follow.
const KUBELETS: &str = "1.25 to 1.36";

/// The cases that were run on the plugins of a command, each with its verdict.
///
/// It serializes to the JSON of `nodeplug check`. Text that came from the plugin is escaped, so it
/// is safe to print. `Display` gives a line for each case that has not passed.
///
/// ```
/// use nodeplug_diagnose::check::Report;
///
/// fn assert_conforms(report: &Report) {
///     assert!(report.is_success(), "{report}");
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    #[serde(rename = "type")]
    plugin_type: Option<String>,
    #[serde(rename = "name")]
    plugin_name: Option<String>,
    plugins: Vec<CheckedPlugin>,
    kubelets: &'static str,
    cases: Vec<Case>,
    output: Vec<String>,
    #[serde(skip)]
    selection: Selection,
}

impl Report {
    /// Every plugin that the command has started.
    pub fn plugins(&self) -> &[CheckedPlugin] {
        &self.plugins
    }

    /// The kubelets that the verdicts are about, unless a [case](Case::kubelets) names fewer.
    pub fn kubelets(&self) -> &str {
        self.kubelets
    }

    /// The cases in the order in which they ran. A plugin that a kubelet would not register has
    /// only those of the handshake.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// The last lines that the plugin wrote, if it exited by itself or never made itself known.
    pub fn output(&self) -> &[String] {
        &self.output
    }

    /// Whether no case [counts against](Case::fails_check) the plugins. The exit status of
    /// `nodeplug check` says the same.
    pub fn is_success(&self) -> bool {
        !self.cases.iter().any(Case::fails_check)
    }

    pub(super) fn new(selection: Selection) -> Self {
        Self {
            kubelets: KUBELETS,
            selection,
            plugin_type: None,
            plugin_name: None,
            plugins: Vec::new(),
            cases: Vec::new(),
            output: Vec::new(),
        }
    }

    pub(super) fn includes(&self, case: Definition) -> bool {
        self.selection.includes(case)
    }

    pub(super) fn add_plugin(&mut self, identity: &Identity) {
        let plugin = CheckedPlugin::of(identity);
        self.plugin_type.get_or_insert(plugin.plugin_type.clone());
        self.plugin_name.get_or_insert(plugin.name.clone());
        if !self.plugins.contains(&plugin) {
            self.plugins.push(plugin);
        }
    }

    pub(super) fn set_output(&mut self, printable_lines: Vec<String>) {
        self.output = printable_lines;
    }

    pub(super) fn record(&mut self, plugin: &Identity, case: Definition, observation: Observation) {
        self.push(Some(CheckedPlugin::of(plugin)), case, observation);
    }

    /// For what is about no one plugin.
    pub(super) fn record_for_command(&mut self, case: Definition, observation: Observation) {
        self.push(None, case, observation);
    }

    /// A case that was chosen by its name must not be left out in silence.
    pub(super) fn record_unrun(&mut self, cases: &[Definition]) {
        for &case in cases {
            let has_run = self.cases.iter().any(|one| one.name == case.name);
            if self.selection.only.contains(case.name) && !has_run {
                let seen = "it applies to no plugin that was registered, or needs --volumes";
                self.record_for_command(case, Observation::skip(seen));
            }
        }
    }

    fn push(&mut self, plugin: Option<CheckedPlugin>, case: Definition, observation: Observation) {
        let verdict = observation.verdict;
        // A case that was not chosen runs only where others need it, so its failure is theirs.
        if !self.includes(case) && verdict != Verdict::Fail {
            return;
        }
        let may_be_allowed = verdict != Verdict::Pass && !observation.ends_check;
        let allowed = may_be_allowed && self.selection.allowed.contains(case.name);
        self.cases.push(Case {
            name: case.name,
            plugin,
            verdict,
            seen: printable(&observation.seen),
            why: case.why,
            kubelets: observation.kubelets,
            allowed,
            fails_check: !allowed && self.selection.rejects(case, verdict),
        });
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passed = self
            .cases
            .iter()
            .filter(|case| case.verdict == Verdict::Pass);
        write!(f, "{} of {} cases passed", passed.count(), self.cases.len())?;

        for case in self
            .cases
            .iter()
            .filter(|case| case.verdict != Verdict::Pass)
        {
            let plugin = case.plugin().map_or("the command", CheckedPlugin::name);
            write!(
                f,
                "\n{:?} {} for {plugin}: {}",
                case.verdict, case.name, case.seen
            )?;
        }
        self.output
            .iter()
            .try_for_each(|line| write!(f, "\n> {line}"))
    }
}

/// A plugin as it has made itself known.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct CheckedPlugin {
    #[serde(rename = "type")]
    plugin_type: String,
    name: String,
}

impl CheckedPlugin {
    fn of(identity: &Identity) -> Self {
        Self {
            plugin_type: printable(&identity.plugin_type),
            name: printable(&identity.name),
        }
    }

    /// Its type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        &self.plugin_type
    }

    /// The name of its driver or its resource.
    pub fn name(&self) -> &str {
        &self.name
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
#[serde(rename_all = "camelCase")]
pub struct Case {
    name: &'static str,
    plugin: Option<CheckedPlugin>,
    #[serde(rename = "result")]
    verdict: Verdict,
    seen: String,
    why: &'static str,
    kubelets: Option<&'static str>,
    allowed: bool,
    fails_check: bool,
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

    /// The plugin that it is about. `None` means the command as a whole.
    pub fn plugin(&self) -> Option<&CheckedPlugin> {
        self.plugin.as_ref()
    }

    /// The kubelets that the verdict is about, such as `from 1.36`. `None` means all.
    pub fn kubelets(&self) -> Option<&str> {
        self.kubelets
    }

    /// Whether it has not passed, and was [allowed](super::Check::allow) not to.
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }

    /// Whether it keeps the report from being a [success](Report::is_success).
    pub fn fails_check(&self) -> bool {
        self.fails_check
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
    /// The case could not see what it needed to, and so says nothing of the plugin.
    Skip,
}
