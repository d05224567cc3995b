//! Pods by their names, as the users of the `nodeplug` program know them.

use std::collections::BTreeSet;
use std::sync::Arc;

use nodeplug_wire::lock;

use super::cluster::Object;
use super::error::Error;
use super::json::text;
use super::manager::Pods;
use super::pending::{PendingRequest, Purpose};
use super::pod::Pod;
use super::volumes::{self, Volumes};

/// The tries of one request to mount a pod by its name. An unmount cancels all of them, also before
/// the pod has been read. This is not a stable API.
#[derive(Debug)]
pub struct NamedMount {
    pods: Pods,
    namespace: String,
    name: String,
    request: Arc<PendingRequest>,
}

impl NamedMount {
    /// Reads the pod, and mounts its volumes as [`Pods::mount_volumes`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does, if the pod is not on this node, or if the request has been cancelled.
    pub async fn try_once(&self) -> Result<Volumes, Error> {
        let fetching = self.pods.fetch(&self.namespace, &self.name);
        let pod = self.request.cancellable(fetching).await?;
        self.request.set_uid(pod.uid());
        self.request.check()?;
        self.pods.mount_for(&pod, self.request.clone()).await
    }

    /// Whether the pod has been unmounted or the node has stopped, so that no try can succeed.
    pub fn is_cancelled(&self) -> bool {
        self.request.cancellation.is_cancelled()
    }
}

/// This is not a stable API.
#[doc(hidden)]
impl Pods {
    /// Registers a request to mount the pod of this name.
    pub fn mount_named(&self, namespace: &str, name: &str) -> NamedMount {
        let pod = format!("{namespace}/{name}");
        NamedMount {
            pods: self.clone(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            request: self.shared.pending.add(Purpose::Volumes, pod, None),
        }
    }

    /// Cancels the mounts of the pods of this name, or of the one that has `uid`. Returns the UIDs
    /// to unmount, since a cancelled mount may have had some of its effect.
    pub fn cancel_mounts(&self, namespace: &str, name: &str, uid: Option<&str>) -> Vec<String> {
        let pod = format!("{namespace}/{name}");
        self.shared.pending.cancel_mounts_named(&pod, uid)
    }

    /// Reads a pod that runs on this node.
    async fn fetch(&self, namespace: &str, name: &str) -> Result<Pod, Error> {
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
