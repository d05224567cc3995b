//! Merges the report that the debug pod printed on a node. The pod's image may be another version
//! of nodeplug, or another program altogether, so its text is escaped and truncated again.

use std::path::PathBuf;

use nodeplug_wire::proto::registration::CSI_PLUGIN;
use serde::Deserialize;

use super::finding::escaped;
use super::{Finding, Report, Severity, UNKNOWN_TYPE};
use crate::doctor::facts::remote::has_name;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeReport {
    root: PathBuf,
    root_on_host: Option<PathBuf>,
    healthy: Vec<Plugin>,
    #[serde(default)]
    unconfirmed: Vec<Plugin>,
    findings: Vec<NodeFinding>,
    skipped: Vec<Skipped>,
    #[serde(default)]
    missed_sockets: bool,
}

#[derive(Debug, Deserialize)]
struct Plugin {
    #[serde(rename = "type")]
    plugin_type: String,
    name: String,
    path: String,
    #[serde(default)]
    reason: String,
}

#[derive(Debug, Deserialize)]
struct NodeFinding {
    code: String,
    severity: String,
    subject: String,
    message: String,
    fix: String,
    command: Option<String>,
    #[serde(default)]
    evidence: Vec<String>,
    plugin: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Skipped {
    subject: String,
    reason: String,
}

impl NodeReport {
    /// Returns the kubelet's root directory, as a hostPath must name it.
    pub(crate) fn root(&self) -> PathBuf {
        self.root_on_host.as_ref().unwrap_or(&self.root).clone()
    }

    /// Removes the entries that are irrelevant to a pod which depends only on `plugins`.
    fn keep_only(&mut self, plugins: &[String]) {
        let is_named_in = |text: &str| plugins.iter().any(|name| has_name(text, name));
        self.healthy.retain(|plugin| plugins.contains(&plugin.name));
        self.unconfirmed
            .retain(|plugin| plugins.contains(&plugin.name));
        self.skipped.retain(|skipped| {
            !skipped.subject.starts_with("init of ") || is_named_in(&skipped.subject)
        });
        self.findings
            .retain(|finding| match (finding.code.as_str(), &finding.plugin) {
                ("kubelet-down", _) => true,
                ("registry-not-watched" | "inotify-limit", _) => !plugins.is_empty(),
                ("kubelet-socket-missing", _) => plugins.iter().any(|name| name.contains('/')),
                (_, Some(plugin)) => plugins.contains(plugin),
                // An unresponsive socket can only be matched to a plugin by its path.
                (_, None) => is_named_in(&finding.subject),
            });
    }
}

impl NodeFinding {
    fn escape(self) -> Finding {
        let command = self.command.filter(|command| self.fix.ends_with(command));
        let advice = &self.fix[..self.fix.len() - command.as_ref().map_or(0, String::len)];
        // A newer image may have a severity that we do not know.
        let severity = match self.severity.as_str() {
            "error" => Severity::Error,
            _ => Severity::Warning,
        };
        let mut finding = Finding::new(
            severity,
            escaped(self.code),
            self.subject,
            self.message,
            advice.trim_end(),
        );
        if let Some(command) = command {
            finding = finding.with_command(command);
        }
        if let Some(plugin) = self.plugin {
            finding = finding.with_plugin(&plugin);
        }
        finding.with_evidence(self.evidence)
    }
}

impl Report {
    pub(crate) fn merge_from_node(&mut self, mut other: NodeReport) {
        self.root = Some(escaped(other.root.display()));
        self.missed_sockets |= other.missed_sockets;
        if self.pod.is_some() {
            other.keep_only(&self.plugin_names());
        }

        // The node-local result for a plugin replaces what was inferred through the API server.
        let is_seen = |name: &str| {
            other
                .healthy
                .iter()
                .chain(&other.unconfirmed)
                .any(|plugin| plugin.name == name)
        };
        let sockets = other.healthy.iter().chain(&other.unconfirmed);
        let unclaimed = sockets.filter(|plugin| {
            plugin.plugin_type != CSI_PLUGIN || !self.plugin_names().contains(&plugin.name)
        });
        let unclaimed = unclaimed.count();
        self.healthy.retain(|plugin| !is_seen(&plugin.name));
        self.unconfirmed.retain(|plugin| !is_seen(plugin.name()));
        self.account_for_unnamed(unclaimed);
        for plugin in &other.healthy {
            self.add_healthy(&plugin.plugin_type, &plugin.name, &plugin.path);
        }
        for plugin in &other.unconfirmed {
            self.add_unconfirmed(
                &plugin.plugin_type,
                &plugin.name,
                &plugin.path,
                &plugin.reason,
            );
        }

        let remote_findings = self.findings.len();
        for finding in other.findings.into_iter().map(NodeFinding::escape) {
            // The remote finding has the better fix, because it knows the plugin's DaemonSet.
            let mut known = self.findings[..remote_findings].iter_mut();
            match known
                .find(|known| known.code() == finding.code() && known.plugin() == finding.plugin())
            {
                Some(known) => known.add_evidence(format!(
                    "on the node: {}: {}",
                    finding.subject(),
                    finding.message()
                )),
                None => self.add(finding),
            }
        }
        for skipped in other.skipped {
            self.skip_once(&skipped.subject, skipped.reason);
        }
    }

    /// Handles the plugin pods whose driver or resource name is unknown. `sockets` is the number of
    /// sockets on the node that may belong to them. The pods stay unconfirmed only if they
    /// outnumber those sockets.
    fn account_for_unnamed(&mut self, sockets: usize) {
        let (unnamed, named): (Vec<_>, Vec<_>) = std::mem::take(&mut self.unconfirmed)
            .into_iter()
            .partition(|plugin| plugin.plugin_type() == UNKNOWN_TYPE);
        self.unconfirmed = named;
        if unnamed.len() <= sockets {
            return;
        }
        for plugin in unnamed {
            let reason = "its pod is running, but no socket on the node could be matched to it";
            self.add_unconfirmed(UNKNOWN_TYPE, plugin.name(), "", reason);
        }
    }

    /// Returns the name of every plugin that a chain has reached.
    fn plugin_names(&self) -> Vec<String> {
        let healthy = self.healthy.iter().map(|plugin| plugin.name());
        let unconfirmed = self.unconfirmed.iter().map(|plugin| plugin.name());
        let with_findings = self.findings.iter().filter_map(Finding::plugin);
        healthy
            .chain(unconfirmed)
            .chain(with_findings)
            .map(String::from)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn finding(code: &str, subject: &str) -> Value {
        json!({"code": code, "severity": "error", "subject": subject, "message": "m", "fix": "f"})
    }

    /// Returns the report for a pod that uses the driver `a.com`, merged with these findings from
    /// its node.
    fn merged(findings: &[Value]) -> Report {
        let mut report = Report::of_remote(Some("n/p".into()), None);
        report.add_healthy("CSIPlugin", "a.com", "");
        let other = json!({"root": "/k", "healthy": [], "skipped": [], "findings": findings});
        report.merge_from_node(NodeReport::deserialize(other).unwrap());
        report
    }

    #[test]
    fn findings_about_other_plugins_are_dropped_from_a_pod_report() {
        let report = merged(&[
            finding("stale-socket", "/r/a.com-reg.sock"),
            finding("stale-socket", "/r/b.com-reg.sock"),
            finding("kubelet-socket-missing", "/d/kubelet.sock"),
            finding("registry-not-watched", "/r"),
        ]);
        assert_eq!(
            report.summary(),
            ["stale-socket /r/a.com-reg.sock", "registry-not-watched /r"]
        );
    }

    #[test]
    fn a_plugin_that_is_unconfirmed_in_either_report_stays_unconfirmed() {
        let mut report = Report::of_remote(None, Some("n"));
        report.add_healthy("CSIPlugin", "a.com", "");
        report.add_unconfirmed(UNKNOWN_TYPE, "ns/gpu", "", "");
        let doubted = json!({"type": "CSIPlugin", "name": "a.com", "path": ""});
        let other = json!({
            "root": "/k", "healthy": [], "unconfirmed": [doubted], "skipped": [], "findings": [],
        });

        report.merge_from_node(NodeReport::deserialize(other).unwrap());
        report.remove_plugins_with_findings();

        assert!(report.healthy().is_empty());
        assert_eq!(report.unconfirmed().len(), 2);
    }

    #[test]
    fn text_from_the_debug_pod_is_escaped() {
        let report = merged(&[finding("\x1b[2J", "a.com \x07")]);
        assert_eq!(report.summary(), [r"\u{1b}[2J a.com \u{7}"]);
    }
}
