//! The fixes that several checks give.

pub(super) const RESTART_PLUGIN: &str = "Read the plugin's log, and restart its pod.";

pub(crate) const CLOSED_PROCESSES: &str = "some of the node's processes are closed to us; run as \
    root, and in a pod with hostPID and privileges, as --profile=sysadmin gives";

/// For a finding that was made from afar, where the cause cannot be seen.
pub(super) fn examine_that_node(node: &str) -> String {
    format!(
        "Check that the driver's DaemonSet has a pod on {node}. If it has, run nodeplug doctor \
         there."
    )
}
