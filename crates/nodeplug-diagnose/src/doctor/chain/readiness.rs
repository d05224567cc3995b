//! The link of the node itself. While its kubelet is down, all that the cluster says of it is old.
//!
//! Codes: `node-not-ready`, `kubelet-down`.

use super::{Chain, Outcome, age, broken};
use crate::doctor::facts::remote::Scene;
use crate::doctor::report::Finding;

const LINK: &str = "kubelet";
const ADVICE: &str = "See that the machine runs, and read its kubelet's log there:";
const READ_LOG: &str = "journalctl -u kubelet -n 50";

pub(super) fn check(chain: &mut Chain<'_>, scene: &Scene<'_>) -> Outcome {
    let name = &scene.node.name;
    let Some(node) = chain.need(LINK, &scene.node.node)? else {
        let message = "there is no such Node: it was deleted, or its name is mistyped";
        let finding = Finding::error(
            "node-not-ready",
            name,
            message,
            "Make the pod again, on one of these:",
        );
        return broken(LINK, finding.with_command("kubectl get nodes".into()));
    };
    let Some(ready) = node.readiness() else {
        return chain.open(LINK, "no kubelet has ever reported on this node");
    };
    if !ready.is_true() {
        let message = "the node is not ready, so no pod starts on it";
        let finding = Finding::error("node-not-ready", name, message, ADVICE);
        return broken(
            LINK,
            finding
                .with_command(READ_LOG.into())
                .quoting([&ready.message]),
        );
    }

    // The Node stays ready for most of a minute after its kubelet has gone.
    if let Some(evidence) = sign_of_dead_kubelet(chain, scene) {
        let message = "the Node is still marked ready, but its kubelet has stopped or is cut off";
        let finding = Finding::error("kubelet-down", name, message, ADVICE);
        return broken(
            LINK,
            finding.with_command(READ_LOG.into()).quoting([evidence]),
        );
    }
    chain.sound(LINK, "it reports that the node is ready");
    Ok(())
}

fn sign_of_dead_kubelet(chain: &mut Chain<'_>, scene: &Scene<'_>) -> Option<String> {
    if let Some(Some(lease)) = chain.want(&scene.node.lease)
        && let Some(silence) = lease.silence(scene.now)
    {
        return Some(format!("its Lease was last renewed {} ago", age(silence)));
    }

    // The API server gets a log from the kubelet, and says if nothing listens there.
    let mut failures = scene
        .node
        .logs
        .values()
        .filter_map(|log| log.as_ref().err());
    let refusal = failures.find(|unread| {
        unread.reason.contains("/containerLogs/")
            && unread.reason.ends_with("connect: connection refused")
    })?;
    let (_, dial) = refusal.reason.rsplit_once("\": ")?;
    Some(format!("the API server cannot reach it: {dial}"))
}
