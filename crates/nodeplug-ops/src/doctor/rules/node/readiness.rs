//! Checks the node itself. While its kubelet is down, the node's status in the cluster is stale.
//!
//! Codes: `node-not-ready`, `kubelet-down`.

use super::{Chain, Outcome, age, broken};
use crate::doctor::facts::remote::NodeContext;
use crate::doctor::report::Finding;

const LINK: &str = "kubelet";
const ADVICE: &str = "Check that the machine is up, and read the kubelet's log on it:";
const READ_LOG: &str = "journalctl -u kubelet -n 50";

pub(super) fn check(chain: &mut Chain<'_>, context: &NodeContext<'_>) -> Outcome {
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
        let finding = Finding::error("node-not-ready", name, message, ADVICE);
        return broken(
            LINK,
            finding
                .with_command(READ_LOG.into())
                .with_evidence([&ready.message]),
        );
    }

    // The Node stays Ready for almost a minute after its kubelet has stopped.
    if let Some(evidence) = sign_of_dead_kubelet(chain, context) {
        let message =
            "the Node is still marked Ready, but its kubelet has stopped or is unreachable";
        let finding = Finding::error("kubelet-down", name, message, ADVICE);
        return broken(
            LINK,
            finding
                .with_command(READ_LOG.into())
                .with_evidence([evidence]),
        );
    }
    chain.ok(LINK, "the Node is Ready");
    Ok(())
}

fn sign_of_dead_kubelet(chain: &mut Chain<'_>, context: &NodeContext<'_>) -> Option<String> {
    if let Some(Some(lease)) = chain.optional(&context.node.lease)
        && let Some(lease_age) = lease.age_if_stale(context.now)
    {
        return Some(format!(
            "the node's Lease was last renewed {} ago",
            age(lease_age)
        ));
    }

    // The API server fetches logs from the kubelet, and its error shows when the kubelet refuses
    // connections.
    let mut failures = context
        .node
        .logs
        .values()
        .filter_map(|log| log.as_ref().err());
    let refusal = failures.find(|unread| {
        unread.reason.contains("/containerLogs/")
            && unread.reason.ends_with("connect: connection refused")
    })?;
    let (_, dial) = refusal.reason.rsplit_once("\": ")?;
    Some(format!("the API server cannot reach the kubelet: {dial}"))
}
