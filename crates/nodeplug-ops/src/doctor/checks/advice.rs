//! Advice and messages that several checks share.

use crate::doctor::facts::objects::Node;
use crate::doctor::shell::quote;

/// Since this minor version, the kubelet retries a failed registration.
const RETRIES_FROM: u32 = 36;

pub(super) const RESTART_PLUGIN: &str = "Check the plugin's log, and restart its pod.";

pub(super) const EXAMINE_NODE: &str = "Check that the driver is installed, and examine the node:";

pub(crate) const INACCESSIBLE_PROCESSES: &str = "some of the node's processes cannot be \
    inspected; run as root, and in a pod use hostPID and privileged mode, as --profile=sysadmin \
    does";

/// Returns the command that examines one node, in more detail than `--cluster` does.
pub(super) fn examine_node_command(node: &str) -> String {
    format!("nodeplug doctor --node {}", quote(node))
}

/// Returns the command that examines one pod. `pod` is `namespace/name`.
pub(super) fn examine_pod_command(pod: &str) -> String {
    format!("nodeplug doctor --pod {}", quote(pod))
}

/// Returns a sentence on why a healthy driver can be missing from the CSINode of `node`.
pub(crate) fn why_not_listed(node: &Node) -> &'static str {
    match node.kubelet_release() {
        Some(RETRIES_FROM..) => {
            "Either registration failed and the kubelet will retry within 2 minutes, or the \
             CSINode was replaced"
        }
        Some(_) => {
            "Either registration failed, which this kubelet does not retry, or the CSINode was \
             replaced"
        }
        None => {
            "Either registration failed, which kubelets before 1.36 do not retry, or the CSINode \
             was replaced"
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
        assert!(said_of("v1.35.2").contains("does not retry"));
        assert!(said_of("v1.36.0").contains("will retry"));
    }
}
