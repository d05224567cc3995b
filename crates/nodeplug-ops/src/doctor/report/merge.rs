//! Merges the report about a node's sockets into the report about the chains of dependencies, which
//! were checked through the API server. With `--image`, both reports may describe the same plugin.

use nodeplug_wire::proto::registration::CSI_PLUGIN;

use super::{Report, UNKNOWN_TYPE, Unconfirmed};
use crate::doctor::facts::contains_whole_name;

impl Report {
    pub(crate) fn merge_from_host(&mut self, mut other: Self) {
        self.root = other.root.take();
        self.root_on_host = other.root_on_host.take();
        self.missed_sockets |= other.missed_sockets;
        if self.pod.is_some() {
            other.retain_relevant_to(&self.plugin_names());
        }

        // The result from a plugin's socket replaces what was inferred from its pod.
        let unconfirmed = other.unconfirmed.iter().map(|entry| &entry.plugin);
        let sockets = Vec::from_iter(other.healthy.iter().chain(unconfirmed));
        let has_socket = |name: &str| sockets.iter().any(|plugin| plugin.name == name);
        let names = self.plugin_names();
        let unmatched_sockets = sockets
            .iter()
            .filter(|plugin| plugin.plugin_type != CSI_PLUGIN || !names.contains(&plugin.name))
            .count();
        self.healthy.retain(|plugin| !has_socket(&plugin.name));
        self.unconfirmed
            .retain(|entry| !has_socket(&entry.plugin.name));
        self.match_unnamed_pods_to_sockets(unmatched_sockets);
        self.healthy.extend(other.healthy);
        self.unconfirmed.extend(other.unconfirmed);

        let chain_finding_count = self.findings.len();
        for finding in other.findings {
            // The chain's finding has the better fix, because it knows the plugin's DaemonSet.
            let mut chain_findings = self.findings[..chain_finding_count].iter_mut();
            match chain_findings
                .find(|known| known.code == finding.code && known.plugin == finding.plugin)
            {
                Some(known) if known.message == finding.message => {}
                Some(known) => {
                    known.add_evidence(format!(
                        "on the node: {}: {}",
                        finding.subject, finding.message
                    ));
                    for line in &finding.evidence {
                        known.add_evidence(line);
                    }
                }
                None => self.add(finding),
            }
        }
        for skipped in other.skipped {
            self.skip_once(&skipped.subject, skipped.reason);
        }
    }

    /// Removes the entries that are irrelevant to a pod which depends only on `plugins`.
    fn retain_relevant_to(&mut self, plugins: &[String]) {
        self.healthy.retain(|plugin| plugins.contains(&plugin.name));
        self.unconfirmed
            .retain(|entry| plugins.contains(&entry.plugin.name));
        self.skipped.retain(|skipped| {
            skipped
                .plugin
                .as_ref()
                .is_none_or(|name| plugins.contains(name))
        });
        self.findings
            .retain(|finding| match (finding.code, &finding.plugin) {
                ("kubelet-down", _) => true,
                ("registry-not-watched" | "inotify-limit", _) => !plugins.is_empty(),
                ("kubelet-socket-missing", _) => plugins.iter().any(|name| name.contains('/')),
                (_, Some(plugin)) => plugins.contains(plugin),
                // A socket that does not respond has not reported a plugin name, so look for the
                // name in the finding's subject, which is the socket's path.
                (_, None) => plugins
                    .iter()
                    .any(|name| contains_whole_name(&finding.subject, name)),
            });
    }

    /// Handles the plugin pods whose driver or resource name is unknown. `socket_count` is the
    /// number of sockets on the node that may belong to them. The pods stay unconfirmed only if
    /// they outnumber those sockets.
    fn match_unnamed_pods_to_sockets(&mut self, socket_count: usize) {
        let (unnamed, named): (Vec<_>, Vec<_>) = std::mem::take(&mut self.unconfirmed)
            .into_iter()
            .partition(|entry| entry.plugin.plugin_type == UNKNOWN_TYPE);
        self.unconfirmed = named;
        if unnamed.len() <= socket_count {
            return;
        }
        for Unconfirmed { plugin, .. } in unnamed {
            let reason = "its pod is running, but no socket on the node could be matched to it";
            self.add_unconfirmed(UNKNOWN_TYPE, &plugin.name, "", reason);
        }
    }

    /// Returns the name of every plugin that a chain has reached.
    fn plugin_names(&self) -> Vec<String> {
        let healthy = self.healthy.iter().map(|plugin| &plugin.name);
        let unconfirmed = self.unconfirmed.iter().map(|entry| &entry.plugin.name);
        let with_findings = self.findings.iter().flat_map(|finding| &finding.plugin);
        healthy
            .chain(unconfirmed)
            .chain(with_findings)
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the report for a pod that uses the driver `a.com`, merged with its node's report
    /// `host`.
    fn merge_into_pod_report(host: Report) -> Report {
        let mut report = Report::default();
        report.set_pod("n/p");
        report.add_healthy("CSIPlugin", "a.com", "");
        report.merge_from_host(host);
        report
    }

    #[test]
    fn findings_about_other_plugins_are_dropped_from_a_pod_report() {
        let mut host = Report::default();
        host.add_error("stale-socket", "/r/a.com-reg.sock", "", "");
        host.add_error("stale-socket", "/r/b.com-reg.sock", "", "");
        host.add_error("kubelet-socket-missing", "/d/kubelet.sock", "", "");
        host.add_error("registry-not-watched", "/r", "", "");

        assert_eq!(
            merge_into_pod_report(host).finding_summaries(),
            ["stale-socket /r/a.com-reg.sock", "registry-not-watched /r"]
        );
    }

    #[test]
    fn skipped_checks_of_other_plugins_are_dropped_from_a_pod_report() {
        let mut host = Report::default();
        host.skip_for_plugin("a.com", "ours", "");
        host.skip_for_plugin("b.com", "theirs", "");
        host.skip("shared", "");

        let subjects = merge_into_pod_report(host)
            .skipped
            .into_iter()
            .map(|check| check.subject);
        assert_eq!(Vec::from_iter(subjects), ["ours", "shared"]);
    }

    #[test]
    fn a_plugin_that_is_unconfirmed_in_either_report_stays_unconfirmed() {
        let mut report = Report::default();
        report.add_healthy("CSIPlugin", "a.com", "");
        report.add_unconfirmed(UNKNOWN_TYPE, "ns/gpu", "", "");
        let mut host = Report::default();
        host.add_unconfirmed("CSIPlugin", "a.com", "", "");

        report.merge_from_host(host);
        report.remove_plugins_with_findings();

        assert!(report.healthy.is_empty());
        assert_eq!(report.unconfirmed.len(), 2);
    }
}
