//! Checks the node itself. While its kubelet is down, the node's status in the cluster is stale.
//!
//! Code: `node-not-ready`.

use super::kubelet;
use crate::doctor::facts::NodeContext;
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, Outcome, broken, broken_if};

const LINK: &str = "kubelet";

pub(crate) fn check(chain: &mut Chain<'_>, context: &NodeContext<'_>) -> Outcome {
    let name = &context.node.name;
    let Some(node) = chain.require(LINK, &context.node.node)? else {
        let message = "the Node does not exist: it was deleted, or its name is misspelled";
        let finding = Finding::error(
            "node-not-ready",
            name,
            message,
            "Recreate the pod on an existing node:",
        );
        return broken(LINK, finding.with_command("kubectl get nodes".into()));
    };
    let Some(ready) = node.readiness() else {
        return chain.inconclusive(LINK, "no kubelet has ever reported this node's status");
    };
    if !ready.is_true() {
        let message = "the Node is NotReady, so no pod can start on it";
        let finding = Finding::error("node-not-ready", name, message, kubelet::read_log_fix());
        return broken(LINK, finding.with_evidence([&ready.message]));
    }

    // The Node stays Ready for almost a minute after its kubelet has stopped.
    chain.optional(&context.node.lease);
    broken_if(LINK, kubelet::check_down(context))?;
    chain.ok(LINK, "the Node is Ready");
    Ok(())
}
