//! The methods that chains use to write a report. A chain is the sequence of checks for one
//! dependency of a pod or a node, such as a volume. Several chains may lead to the same plugin, so
//! these methods ignore duplicates.

use std::fmt::Display;

use super::finding::escape;
use super::{Finding, Link, LinkState, Report, Severity, Unconfirmed};

impl Report {
    pub(crate) fn add_link(
        &mut self,
        chain_name: &str,
        name: &str,
        state: LinkState,
        text: impl Display,
    ) {
        self.chain.push(Link {
            of: escape(chain_name),
            name: name.to_owned(),
            state,
            text: escape(text),
        });
    }

    /// Adds a finding, unless an identical one exists. The message and the evidence are compared
    /// too, because the findings for two volumes of one driver have the same code and subject, and
    /// differ only in their message or event.
    ///
    /// `registration-lost` is an exception. It is one problem however many volumes it affects, so
    /// the events of all those volumes are collected in one finding.
    pub(crate) fn add_once(&mut self, finding: Finding) {
        let is_same = |other: &&mut Finding| {
            other.code == finding.code
                && other.subject == finding.subject
                && other.message == finding.message
                && (other.evidence == finding.evidence || finding.code == "registration-lost")
        };
        let Some(first) = self.findings.iter_mut().find(is_same) else {
            self.add(finding);
            return;
        };
        for line in finding.evidence {
            if !first.evidence.contains(&line) {
                first.add_evidence(line);
            }
        }
    }

    pub(crate) fn skip_once(&mut self, subject: &str, reason: impl Display) {
        if !self
            .skipped
            .iter()
            .any(|skipped| skipped.subject == subject)
        {
            self.skip(subject, reason);
        }
    }

    /// Records a skipped check that the diagnosis depends on, which makes the report inconclusive.
    pub(crate) fn skip_required(&mut self, subject: &str, reason: impl Display) {
        self.skip_once(subject, reason);
        self.has_skipped_required_check = true;
    }

    pub(crate) fn add_healthy_once(&mut self, plugin_type: &str, name: &str, path: impl Display) {
        if !self
            .healthy
            .iter()
            .any(|plugin| plugin.name == name && plugin.plugin_type == plugin_type)
        {
            self.add_healthy(plugin_type, name, path);
        }
    }

    pub(crate) fn add_unconfirmed_once(
        &mut self,
        plugin_type: &str,
        name: &str,
        path: impl Display,
        reason: &str,
    ) {
        if !self
            .unconfirmed
            .iter()
            .any(|entry| entry.plugin.name == name)
        {
            self.add_unconfirmed(plugin_type, name, path, reason);
        }
    }

    /// Copies the broken and unknown links of `part` into the chain `chain_name`. Also copies the
    /// findings and skipped checks of `part`.
    pub(crate) fn merge_failures(&mut self, chain_name: &str, part: Self) {
        for link in part.chain.iter().filter(|link| link.state != LinkState::Ok) {
            self.add_link(chain_name, &link.name, link.state, &link.text);
        }
        for finding in part.findings {
            self.add_once(finding);
        }
        for skipped in part.skipped {
            self.skip_once(&skipped.subject, skipped.reason);
        }
        self.has_skipped_required_check |= part.has_skipped_required_check;
        self.has_step_in_progress |= part.has_step_in_progress;
    }

    /// Copies the checks that `part` has skipped, except those of steps that are merely in progress.
    pub(crate) fn merge_unreadable(&mut self, part: &Self) {
        let is_chain = |subject: &str| part.chain.iter().any(|link| link.of == subject);
        for skipped in part.skipped.iter().filter(|it| !is_chain(&it.subject)) {
            self.skip_once(&skipped.subject, &skipped.reason);
        }
        self.has_skipped_required_check |= part.has_skipped_required_check;
    }

    pub(crate) fn downgrade_to_warnings(&mut self) {
        for finding in &mut self.findings {
            finding.severity = Severity::Warning;
        }
    }

    pub(crate) fn into_first_error(self) -> Option<Finding> {
        self.findings.into_iter().find(Finding::is_error)
    }

    /// Removes the plugins that have a finding from the healthy and unconfirmed lists. A chain may
    /// find a problem with a plugin after the plugin's registration has been found to be OK.
    pub(crate) fn remove_plugins_with_findings(&mut self) {
        let Self {
            findings,
            healthy,
            unconfirmed,
            ..
        } = self;
        let has_finding = |name: &str| {
            findings
                .iter()
                .any(|finding| finding.plugin.as_deref() == Some(name))
        };
        healthy.retain(|plugin| !has_finding(&plugin.name));
        unconfirmed.retain(|Unconfirmed { plugin, .. }| {
            !has_finding(&plugin.name) && !healthy.iter().any(|other| other.name == plugin.name)
        });
    }

    /// Adds `flags` to the kubectl commands of all fixes, so that they use the cluster that was
    /// examined.
    pub(crate) fn add_kubectl_flags(&mut self, flags: &str) {
        for finding in &mut self.findings {
            finding.fix.add_kubectl_flags(flags);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the evidence of each finding, after three volumes have reported `code`.
    fn evidence_per_finding(code: &'static str) -> Vec<String> {
        let mut report = Report::default();
        for event in ["a", "b", "b"] {
            report.add_once(Finding::error(code, "d", "message", "fix").with_evidence([event]));
        }
        let findings = report.findings.iter();
        findings.map(|finding| finding.evidence.join(" ")).collect()
    }

    #[test]
    fn a_lost_registration_is_reported_once_with_the_events_of_all_volumes() {
        assert_eq!(evidence_per_finding("registration-lost"), ["a b"]);
        assert_eq!(evidence_per_finding("mount-fails"), ["a", "b"]);
    }
}
