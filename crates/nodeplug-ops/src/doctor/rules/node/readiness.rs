//! Checks that the Node exists and is Ready, and that its kubelet is running. While the kubelet is
//! down, the node's status in the cluster is stale.
//!
//! Code: `node-not-ready`.

use super::kubelet;
use crate::doctor::facts::NodeContext;
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, fail_link_if_some};
use crate::doctor::shell::quote;

const LINK: &str = "kubelet";

/// Returns the fix for pods and volumes that are stuck on a node that is down.
pub(crate) fn fix_for_down_node(node: &str) -> Fix {
    Fix::with_command(
        "Bring the node back. Or make sure that the machine is powered off, and then mark it as out of service, which releases its pods and volumes. On a machine that is still running, that can corrupt data:",
        format!(
            "kubectl taint node {} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute",
            quote(node)
        ),
    )
}

pub(crate) fn check(chain: &mut Chain<'_>, context: &NodeContext<'_>) -> ChainResult {
    let name = &context.node.name;
    let Some(node) = chain.require(LINK, &context.node.node)? else {
        let message = "the Node does not exist: it was deleted, or its name is misspelled";
        let finding = Finding::error(
            "node-not-ready",
            name,
            message,
            "Recreate the pod on an existing node:",
        );
        return fail_link(LINK, finding.with_command("kubectl get nodes".into()));
    };
    let Some(ready) = node.ready_condition() else {
        return chain.stop_as_inconclusive(LINK, "no kubelet has ever reported this node's status");
    };
    if !ready.is_true() {
        let message = "the Node is NotReady, so no pod can start or stop on it, and the status of its pods is stale";
        let finding = Finding::error(
            "node-not-ready",
            name,
            message,
            kubelet::fix_by_reading_log(),
        );
        return fail_link(LINK, finding.with_evidence([&ready.message]));
    }

    // The Node stays Ready for almost a minute after its kubelet has stopped, so also look for
    // other signs of a stopped kubelet, such as a stale Lease.
    chain.ok_or_record_skipped(&context.node.lease);
    fail_link_if_some(LINK, kubelet::check_not_down(context))?;
    chain.pass_link(LINK, "the Node is Ready");
    Ok(())
}
