//! Pods by their names, as the users of the `nodeplug` program know them.

use std::collections::BTreeSet;
use std::sync::Arc;

use nodeplug_wire::lock;
use tokio_util::sync::CancellationToken;

use super::cluster::Object;
use super::error::Error;
use super::json::text;
use super::manager::Pods;
use super::pod::Pod;
use super::volumes;

/// This is not a stable API.
#[doc(hidden)]
impl Pods {
    /// Reads a pod that runs on this node.
    pub async fn fetch(&self, namespace: &str, name: &str) -> Result<Pod, Error> {
        let cluster = self.shared.cluster()?;
        let object = match cluster.find(Object::Pod(namespace, name)).await {
            Ok(Some(object)) => object,
            // These are the words with which a node's own identity is refused every other pod.
            Err(error) if !error.to_string().contains("no relationship found") => {
                return Err(error);
            }
            _ => {
                return Err(Error::retryable(format!(
                    "there is no pod {namespace}/{name} on {}; check its name, its namespace and \
                     its node",
                    cluster.node_name
                )));
            }
        };
        let pod = Pod::new(&object)?;
        match text(&pod.spec()["nodeName"]) {
            node if node == cluster.node_name => Ok(pod),
            "" => Err(Error::retryable(format!("{pod} is not scheduled yet"))),
            node => Err(Error::permanent(format!(
                "{pod} is on the node {node}, and this is {}; mount it there",
                cluster.node_name
            ))),
        }
    }

    /// The pods of this name that have volumes. An earlier one may still have its own.
    pub fn uids_named(&self, namespace: &str, name: &str) -> Vec<String> {
        let mut uids = Vec::new();
        self.shared.records.for_each(|record| {
            if record.namespace == namespace && record.name == name && !record.volumes.is_empty() {
                uids.push(record.uid.clone());
            }
        });
        uids
    }

    /// The pods that may have volumes, and whose records are damaged or lost.
    pub fn nameless_uids(&self) -> BTreeSet<String> {
        let records = &self.shared.records;
        let lost = volumes::uids(&self.shared).filter(|uid| records.get(uid).is_none());
        lost.chain(records.unusable_uids()).collect()
    }

    /// Is cancelled by the next request to unmount this pod.
    pub fn next_unmount(&self, uid: &str) -> Arc<CancellationToken> {
        self.shared.interruption(uid)
    }

    /// What each volume of a pod is waiting for.
    pub fn steps(&self, namespace: &str, name: &str) -> Vec<String> {
        let wanted = format!("{namespace}/{name}");
        let mut steps = Vec::new();
        for ((pod, volume), step) in lock(&self.shared.steps).iter() {
            if *pod == wanted {
                steps.push(format!("{volume}: {step}"));
            }
        }
        steps
    }
}
