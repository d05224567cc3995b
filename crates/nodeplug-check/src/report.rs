//! The report of a check. Later releases may add cases and JSON keys, but must never remove any.

use std::fmt::{self, Display};

use nodeplug_util::text::printable;
use serde::Serialize;

use super::kubelet::Identity;
use super::observation::{CaseDefinition, Observation};
use super::selection::Selection;

/// The kubelet versions whose behaviour the cases model.
const KUBELET_VERSIONS: &str = "1.25 to 1.36";

/// The cases that were run against a command's plugins, each with its verdict.
///
/// The report serializes to the JSON output of `nodeplug check`. Text from the plugin is escaped,
/// so it is safe to print. `Display` prints one line for each case that did not pass.
///
/// ```
/// use nodeplug_check::Report;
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
    /// Returns every plugin that the command started.
    pub fn plugins(&self) -> &[CheckedPlugin] {
        &self.plugins
    }

    /// Returns the kubelet versions that the verdicts apply to, unless a [case](Case::kubelets)
    /// names a narrower range.
    pub fn kubelets(&self) -> &str {
        self.kubelets
    }

    /// Returns the cases in the order in which they ran. If a kubelet would not register a plugin,
    /// only the handshake cases are listed for that plugin.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// Returns the plugin's last lines of output, if it exited on its own or never registered.
    pub fn output(&self) -> &[String] {
        &self.output
    }

    /// Returns true if no case [fails the check](Case::fails_check). This also determines the exit
    /// status of `nodeplug check`.
    pub fn is_success(&self) -> bool {
        !self.cases.iter().any(Case::fails_check)
    }

    pub(super) fn new(selection: Selection) -> Self {
        Self {
            kubelets: KUBELET_VERSIONS,
            selection,
            plugin_type: None,
            plugin_name: None,
            plugins: Vec::new(),
            cases: Vec::new(),
            output: Vec::new(),
        }
    }

    pub(super) fn is_selected(&self, case: CaseDefinition) -> bool {
        self.selection.includes(case)
    }

    pub(super) fn add_plugin(&mut self, identity: &Identity) {
        let plugin = CheckedPlugin::from_identity(identity);
        self.plugin_type.get_or_insert(plugin.plugin_type.clone());
        self.plugin_name.get_or_insert(plugin.name.clone());
        if !self.plugins.contains(&plugin) {
            self.plugins.push(plugin);
        }
    }

    pub(super) fn set_output(&mut self, printable_lines: Vec<String>) {
        self.output = printable_lines;
    }

    pub(super) fn record(
        &mut self,
        plugin: &Identity,
        case: CaseDefinition,
        observation: Observation,
    ) {
        self.push(
            Some(CheckedPlugin::from_identity(plugin)),
            case,
            observation,
        );
    }

    /// Records a result that applies to the whole command and not to a single plugin.
    pub(super) fn record_for_command(&mut self, case: CaseDefinition, observation: Observation) {
        self.push(None, case, observation);
    }

    /// Records a skip for each case that was selected by name but did not run, so that it is not
    /// silently omitted.
    pub(super) fn record_not_run(&mut self, cases: &[CaseDefinition]) {
        for &case in cases {
            let has_run = self.cases.iter().any(|result| result.name == case.name);
            if self.selection.only.contains(case.name) && !has_run {
                let seen = "the case applies to none of the registered plugins, or needs --volumes";
                self.record_for_command(case, Observation::skip(seen));
            }
        }
    }

    fn push(
        &mut self,
        plugin: Option<CheckedPlugin>,
        case: CaseDefinition,
        observation: Observation,
    ) {
        let verdict = observation.verdict;
        // A case that was not selected runs only because the selected cases depend on it, so report
        // it only if it fails.
        if !self.is_selected(case) && verdict != Verdict::Fail {
            return;
        }
        let may_be_allowed = verdict != Verdict::Pass && !observation.is_fatal;
        let allowed = may_be_allowed && self.selection.allowed.contains(case.name);
        self.cases.push(Case {
            name: case.name,
            plugin,
            verdict,
            seen: printable(&observation.seen),
            why: case.why,
            kubelets: observation.kubelet_versions,
            allowed,
            fails_check: !allowed && self.selection.fails_check(case, verdict),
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

/// The type and name that a plugin registered with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct CheckedPlugin {
    #[serde(rename = "type")]
    plugin_type: String,
    name: String,
}

impl CheckedPlugin {
    fn from_identity(identity: &Identity) -> Self {
        Self {
            plugin_type: printable(&identity.plugin_type),
            name: printable(&identity.name),
        }
    }

    /// Returns the plugin's type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        &self.plugin_type
    }

    /// Returns the plugin's driver name or resource name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// One case that was run.
///
/// ```
/// use nodeplug_check::Case;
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
    /// Returns the case's stable name, such as `kubelet-restart`.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Returns the case's verdict.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// Returns a description of the plugin's observed behaviour. The text is for people, and may
    /// change.
    pub fn seen(&self) -> &str {
        &self.seen
    }

    /// Returns an explanation of why the case matters on a real node.
    pub fn why(&self) -> &str {
        self.why
    }

    /// Returns the plugin that the case tested. `None` means the command as a whole.
    pub fn plugin(&self) -> Option<&CheckedPlugin> {
        self.plugin.as_ref()
    }

    /// Returns the kubelet versions that the verdict applies to, such as `from 1.36`. `None` means
    /// all versions.
    pub fn kubelets(&self) -> Option<&str> {
        self.kubelets
    }

    /// Returns true if the case did not pass but was [allowed](super::Check::allow).
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }

    /// Returns true if this case keeps the report from being a [success](Report::is_success).
    pub fn fails_check(&self) -> bool {
        self.fails_check
    }
}

/// The result of a [`Case`] for one plugin.
///
/// ```
/// use nodeplug_check::{Report, Verdict};
///
/// fn passes_without_warnings(report: &Report) -> bool {
///     report.cases().iter().all(|case| case.verdict() == Verdict::Pass)
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// The plugin did what the kubelet needs.
    Pass,
    /// The plugin works in normal operation, but not after a less common event or with an older
    /// kubelet.
    Warn,
    /// The plugin breaks on a real kubelet in normal operation.
    Fail,
    /// The case could not be evaluated, so it implies nothing about the plugin.
    Skip,
}
