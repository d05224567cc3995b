//! The fixes that several checks give.

use crate::doctor::facts::objects::Node;
use crate::doctor::shell::quote;

/// From this release the kubelet tries a failed registration again.
const RETRIES_FROM: u32 = 36;

pub(super) const RESTART_PLUGIN: &str = "Read the plugin's log, and restart its pod.";

pub(super) const LOOK_CLOSER: &str = "See that the driver is installed, and look closer:";

pub(crate) const CLOSED_PROCESSES: &str = "some of the node's processes are closed to us; run as \
    root, and in a pod with hostPID and privileges, as --profile=sysadmin gives";

/// For a finding on a whole cluster, which has not looked as closely as this does.
pub(super) fn examine_that_node(node: &str) -> String {
    format!("nodeplug doctor --node {}", quote(node))
}

/// `pod` is `namespace/name`.
pub(super) fn examine_that_pod(pod: &str) -> String {
    format!("nodeplug doctor --pod {}", quote(pod))
}

/// The ways in which a sound driver comes to be missing from the CSINode of `node`.
pub(crate) fn why_not_listed(node: &Node) -> &'static str {
    match node.kubelet_release() {
        Some(RETRIES_FROM..) => {
            "The kubelet has failed and tries again within 2 minutes, or the CSINode was replaced"
        }
        Some(_) => {
            "The kubelet has failed once and does not try again, or the CSINode was replaced"
        }
        None => {
            "The kubelet has failed, and before 1.36 does not try again; or the CSINode was replaced"
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kubelet_retries_from_1_36() {
        let said_of = |version: &str| {
            let node = json!({"status": {"nodeInfo": {"kubeletVersion": version}}});
            why_not_listed(&serde_json::from_value(node).unwrap())
        };
        assert!(said_of("v1.35.2").contains("does not try again"));
        assert!(said_of("v1.36.0").contains("tries again"));
    }
}
