//! Looks up pods by namespace and name, which is how users of the `nodeplug` program refer to them.

use std::collections::BTreeSet;
use std::sync::Arc;

use nodeplug_util::lock;

use super::cluster::ObjectName;
use super::error::{Error, ErrorKind};
use super::manager::Pods;
use super::pending::{PendingRequest, Purpose};
use super::pod::Pod;
use super::volumes::{self, Volumes};

/// A request to mount a pod's volumes by the pod's name. It can be attempted several times.
///
/// An unmount cancels all attempts, even before the pod has been read from the API server.
///
/// ```no_run
/// # async fn example(pods: nodeplug_kube::pods::Pods) -> Result<(), nodeplug_kube::pods::Error> {
/// let request = pods.request_mount_by_name("shop", "web");
/// let volumes = request.try_once().await?.complete()?;
/// println!("{:?}", volumes.mounted());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct MountByName {
    pods: Pods,
    namespace: String,
    name: String,
    request: Arc<PendingRequest>,
}

impl MountByName {
    /// Reads the pod, and mounts its volumes as [`Pods::mount_volumes`] does.
    ///
    /// # Errors
    ///
    /// Returns an error if the pod is not on this node, if the request has been cancelled, or if
    /// [`Pods::mount_volumes`] would return one.
    pub async fn try_once(&self) -> Result<Volumes, Error> {
        let fetching = self.pods.fetch_pod(&self.namespace, &self.name);
        let pod = self.request.run_until_cancelled(fetching).await?;
        self.request.set_uid(pod.uid());
        self.request.check_not_cancelled()?;
        self.pods
            .run_mount_request(&pod, self.request.clone())
            .await
    }

    /// Returns whether an unmount of the pod has cancelled this request, or the
    /// [`Node`](crate::Node) has stopped running. If so, no further attempt can succeed.
    pub fn is_cancelled(&self) -> bool {
        self.request.cancellation.is_cancelled()
    }
}

/// Methods for a program whose users identify a pod by its name instead of passing a Pod object.
impl Pods {
    /// Registers a request to mount the volumes of the named pod. Nothing is mounted until
    /// [`MountByName::try_once`] is called.
    pub fn request_mount_by_name(&self, namespace: &str, name: &str) -> MountByName {
        let pod = format!("{namespace}/{name}");
        MountByName {
            pods: self.clone(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            request: self.shared.pending.add(Purpose::Volumes, pod, None),
        }
    }

    /// Cancels the pending mounts of all pods with this name, or only of the pod with `uid` if it
    /// is given.
    ///
    /// Returns the UIDs that the caller should unmount, since a cancelled mount may have partly
    /// taken effect.
    pub fn cancel_mounts(&self, namespace: &str, name: &str, uid: Option<&str>) -> Vec<String> {
        let pod = format!("{namespace}/{name}");
        self.shared.pending.cancel_mounts_by_name(&pod, uid)
    }

    /// Reads a pod from the API server, and checks that it is scheduled to this node.
    async fn fetch_pod(&self, namespace: &str, name: &str) -> Result<Pod, Error> {
        let cluster = self.shared.cluster()?;
        let not_found_message = || {
            format!(
                "there is no pod {namespace}/{name} on {}",
                cluster.node_name
            )
        };
        let pod = match cluster.find(ObjectName::Pod(namespace, name)).await {
            Ok(Some(object)) => Pod::from_object(object)?,
            Ok(None) => {
                let error = Error::not_ready(not_found_message());
                return Err(error.with_hint("check its name, its namespace and its node"));
            }
            // The Node authorizer denies a request for any pod that is not on this node.
            Err(error) if error.kind() == ErrorKind::Forbidden => {
                return Err(error.context(format!(
                    "{}, or this node may not read it",
                    not_found_message()
                )));
            }
            Err(error) => return Err(error),
        };
        match pod.spec().node_name.as_str() {
            node if node == cluster.node_name => Ok(pod),
            "" => Err(Error::not_ready(format!("{pod} is not scheduled yet"))),
            node => Err(Error::invalid(format!(
                "{pod} is on the node {node}, but this node is {}; mount it on its own node",
                cluster.node_name
            ))),
        }
    }

    /// Returns the UIDs of the pods with this name that have volumes. There can be several, since
    /// an earlier pod with the same name may not have been unmounted yet.
    pub fn uids_by_name(&self, namespace: &str, name: &str) -> Vec<String> {
        let mut uids = Vec::new();
        self.shared.records.for_each(|record| {
            if record.namespace == namespace && record.name == name && !record.volumes.is_empty() {
                uids.push(record.uid.clone());
            }
        });
        uids
    }

    /// Returns the UIDs of the pods that may have volumes, but whose names are unknown because
    /// their records are damaged or missing.
    pub fn uids_with_unknown_names(&self) -> BTreeSet<String> {
        let records = &self.shared.records;
        let unrecorded =
            volumes::pod_uids_with_mounts(&self.shared).filter(|uid| records.get(uid).is_none());
        unrecorded.chain(records.unusable_uids()).collect()
    }

    /// Returns a description of the step that each of the pod's volumes is waiting for.
    pub fn pending_steps(&self, namespace: &str, name: &str) -> Vec<String> {
        let full_name = format!("{namespace}/{name}");
        let mut steps = Vec::new();
        for ((pod, volume), step) in lock(&self.shared.pending_steps).iter() {
            if *pod == full_name {
                steps.push(format!("{volume}: {step}"));
            }
        }
        steps
    }
}
