//! The methods with which the checks from afar write a report. Several chains may come to the same
//! plugin, so these say each thing once.

use std::collections::HashMap;
use std::fmt::Display;

use super::finding::escaped;
use super::{Finding, Link, LinkState, Report, Severity};

impl Report {
    pub(crate) fn from_afar(pod: Option<String>, node: Option<&str>) -> Self {
        Self {
            pod: pod.map(escaped),
            node: node.map(escaped),
            ..Self::empty()
        }
    }

    pub(crate) fn add_link(&mut self, of: &str, name: &str, state: LinkState, text: impl Display) {
        self.chain.push(Link {
            of: escaped(of),
            name: name.to_owned(),
            state,
            text: escaped(text),
        });
    }

    pub(crate) fn add_once(&mut self, finding: Finding) {
        let is_same = |other: &Finding| {
            other.code() == finding.code() && other.subject() == finding.subject()
        };
        if !self.findings.iter().any(is_same) {
            self.add(finding);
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

    /// Skips something without which the question cannot be answered.
    pub(crate) fn leave_open(&mut self, subject: &str, reason: impl Display) {
        self.skip_once(subject, reason);
        self.is_left_open = true;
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
        if !self.unconfirmed.iter().any(|plugin| plugin.name() == name) {
            self.add_unconfirmed(plugin_type, name, path, reason);
        }
    }

    /// Takes the links of `part` that are not sound, as those of `of`, with its findings.
    pub(crate) fn take_faults(&mut self, of: &str, part: Self) {
        for link in part
            .chain
            .iter()
            .filter(|link| link.state != LinkState::Sound)
        {
            self.add_link(of, &link.name, link.state, &link.text);
        }
        for finding in part.findings {
            self.add_once(finding);
        }
        for skipped in part.skipped {
            self.skip_once(&skipped.subject, skipped.reason);
        }
        self.is_left_open |= part.is_left_open;
    }

    pub(crate) fn lower_to_warnings(&mut self) {
        for finding in &mut self.findings {
            finding.set_severity(Severity::Warning);
        }
    }

    pub(crate) fn take_first_error(self) -> Option<Finding> {
        self.findings.into_iter().find(Finding::is_error)
    }

    /// Gives each finding that a node lacks a driver the code of its cause. `causes` has those by
    /// the node and the driver.
    pub(crate) fn set_causes(&mut self, causes: &HashMap<(String, String), String>) {
        for finding in self
            .findings
            .iter_mut()
            .filter(|finding| finding.is_lack_of_driver())
        {
            let key = (
                finding.subject().to_owned(),
                finding.plugin().unwrap_or_default().to_owned(),
            );
            if let Some(code) = causes.get(&key) {
                finding.set_cause(code);
            }
        }
    }

    /// A chain may find fault with a plugin after it has passed its registration.
    pub(crate) fn settle_plugins(&mut self) {
        let Self {
            findings,
            healthy,
            unconfirmed,
            ..
        } = self;
        let is_blamed = |name: &str| {
            findings
                .iter()
                .any(|finding| finding.plugin() == Some(name))
        };
        healthy.retain(|plugin| !is_blamed(&plugin.name));
        unconfirmed.retain(|plugin| {
            !is_blamed(plugin.name()) && !healthy.iter().any(|one| one.name == plugin.name())
        });
    }

    /// Makes each kubectl command of the fixes go to the cluster that was examined.
    pub(crate) fn aim_kubectl(&mut self, flags: &str) {
        for finding in &mut self.findings {
            finding.aim_kubectl(flags);
        }
    }
}
