//! The fixes that several checks give.

pub(super) const RESTART_PLUGIN: &str = "Read the plugin's log, and restart its pod.";

/// For a finding that was made from afar, where the cause cannot be seen.
pub(super) fn examine_that_node(node: &str) -> String {
    format!(
        "Check that the driver's DaemonSet has a pod on {node}. If it has, run nodeplug doctor \
         there."
    )
}
