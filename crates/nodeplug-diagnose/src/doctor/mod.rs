//! Finds why plugins are not registered with a real kubelet.
//!
//! It changes nothing. It never sends `NotifyRegistrationStatus`, since a refusal kills upstream's registrar, and
//! never opens `ListAndWatch`, which can steal the kubelet's updates.

mod checks;
mod examine;
mod facts;
mod report;

use std::sync::Arc;
use std::time::Duration;

use checks::{csinode, flex, inotify};
pub use examine::cluster::examine_cluster;
use examine::sockets;
pub use facts::node::{Node, RootArgs};
pub use report::{Report, Severity};
use tokio::time::timeout;

pub struct Access {
    pub kubeconfig: Option<std::path::PathBuf>,
    pub context: Option<String>,
    pub progress: Box<dyn Fn(usize) + Sync>,
}

impl Access {
    async fn client(&self) -> anyhow::Result<kube::Client> {
        Ok(
            nodeplug_kube::cluster::connect(self.kubeconfig.as_deref(), self.context.as_deref())
                .await?,
        )
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// For each call to a plugin. No plugin gets more than two in a row.
const CALL_DEADLINE: Duration = Duration::from_secs(2);
/// For everything else, which runs meanwhile.
const DEADLINE: Duration = Duration::from_secs(4);

pub async fn examine_node(node: Node, access: &Access, run_flex_init: bool) -> Report {
    let node = Arc::new(node);
    let ((mut report, plugins), flex, limits, cluster) = tokio::join!(
        sockets::examine(&node),
        flex::examine(&node, run_flex_init),
        timeout(
            DEADLINE,
            tokio::task::spawn_blocking({
                let node = node.clone();
                move || inotify::examine(&node)
            })
        ),
        timeout(DEADLINE, csinode::read(&node, access)),
    );
    report.merge(flex);
    match limits {
        Ok(Ok(limits)) => report.merge(limits),
        _ => report.skip("inotify limits", "counting took too long"),
    }
    match cluster {
        Ok(Ok(cluster)) => cluster.compare(&plugins, &mut report),
        Ok(Err(error)) => report.skip(
            "the cluster",
            nodeplug_wire::text::with_causes(error.as_ref()),
        ),
        Err(_) => report.skip(
            "the cluster",
            format!("the API server gave no answer within {DEADLINE:?}"),
        ),
    }
    report.list_healthy(&plugins);
    Report {
        root: Some(node.root.display().to_string()),
        node: node.name.clone(),
        ..report
    }
    .sorted()
}
