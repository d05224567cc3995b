//! Waits until the attach/detach controller has attached a volume to this node.
//!
//! This polls, since a node's own identity may not watch VolumeAttachments. All waiting volumes
//! share their reads of the Node, so that they cannot use up the budget that other pods need.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use nodeplug_wire::backoff::Backoff;
use tokio::time::{Instant, sleep};

use super::job::Job;
use crate::api::error::ApiError;
use crate::objects::node::Node;
use crate::pods::cluster::{Cluster, Object};
use crate::pods::error::Error;
use crate::pods::json::{self, is_being_deleted, text};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_secs(1));
const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

pub(super) struct Attached {
    /// What the Node's status gives as its device.
    pub(super) device: String,
    /// What a CSI driver's controller has said of it.
    pub(super) context: BTreeMap<String, String>,
}

/// `unique_name` is already in the Node's `volumesInUse`. A CSI volume has an `attachment` too.
pub(super) async fn wait(
    job: &Job<'_>,
    unique_name: &str,
    attachment: Option<&str>,
) -> Result<Attached, Error> {
    let deadline = job.shared.settings.attach_deadline;
    let cluster = job.cluster()?;
    let started = Instant::now();
    let mut last_check = started;
    let mut backoff = BACKOFF;
    loop {
        let is_last_try = started.elapsed() >= deadline;
        let wants_details = is_last_try || cluster.requests.has_spare_budget();
        let node = cluster.node_after(last_check).await;
        last_check = Instant::now();
        let result = match node {
            Ok(node) => check(cluster, &node, unique_name, attachment, wants_details).await,
            Err(error) => Err(error),
        };

        match result {
            Ok(attached) => return Ok(attached),
            Err(obstacle) if is_last_try => {
                return Err(obstacle.about(format!("it is not attached after {deadline:?}")));
            }
            Err(obstacle) => job.show(format!("waiting to be attached: {obstacle}")),
        }
        let remaining = deadline.saturating_sub(started.elapsed());
        sleep(backoff.next_delay().min(remaining)).await;
    }
}

/// Until the Node lists the volume, its VolumeAttachment only explains the delay. So it is then
/// read only if the caller `wants_details`.
async fn check(
    cluster: &Cluster,
    node: &Node,
    unique_name: &str,
    attachment: Option<&str>,
    wants_details: bool,
) -> Result<Attached, Error> {
    // The controller takes a volume out of this list before it starts to detach it.
    let mut attached = node.status.volumes_attached.iter();
    let listed = attached.find(|volume| volume.name == unique_name);

    let mut context = BTreeMap::new();
    if let Some(name) = attachment
        && (listed.is_some() || wants_details)
    {
        context = attachment_context(cluster, name).await?;
    }
    match listed {
        Some(volume) => {
            let device = volume.device_path.clone();
            Ok(Attached { device, context })
        }
        None => Err(Error::retryable(format!(
            "the controller has not listed {unique_name} in the Node's volumesAttached"
        ))),
    }
}

async fn attachment_context(
    cluster: &Cluster,
    name: &str,
) -> Result<BTreeMap<String, String>, Error> {
    let path = format!("{ATTACHMENTS}/{name}");
    let problem = match cluster.requests.send(Method::GET, &path, None).await {
        Ok(Some(object)) if is_being_deleted(&object) => "is being deleted".to_owned(),
        Ok(Some(object)) if object["status"]["attached"] == true => {
            return Ok(json::map(&object["status"]["attachmentMetadata"]));
        }
        Ok(Some(object)) => match text(&object["status"]["attachError"]["message"]) {
            "" => "has no answer; check that the driver's attacher runs".to_owned(),
            message => format!("has failed: {message}"),
        },
        // A node's own identity is refused one that does not exist.
        Ok(None) | Err(ApiError::Rejected(_)) => {
            "is not there, or not ours to read; see the pod's events".to_owned()
        }
        Err(error) => format!("cannot be read: {error}"),
    };
    let name = Object::VolumeAttachment(name);
    Err(Error::retryable(format!("{name} {problem}")))
}
