//! Waits until the attach/detach controller has attached a volume to this node.
//!
//! This polls, since a node's own identity may not watch VolumeAttachments.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use nodeplug_wire::backoff::Backoff;
use tokio::time::{Instant, sleep};

use super::job::Job;
use crate::api::error::ApiError;
use crate::pods::cluster::{Cluster, Object};
use crate::pods::error::Error;
use crate::pods::json::{self, is_being_deleted, items, text};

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
    let started = Instant::now();
    let mut backoff = BACKOFF;
    loop {
        let obstacle = match look(job.cluster()?, unique_name, attachment).await {
            Ok(attached) => return Ok(attached),
            Err(obstacle) => obstacle,
        };
        if started.elapsed() >= deadline {
            return Err(obstacle.about(format!("it is not attached after {deadline:?}")));
        }
        job.show(format!("waiting to be attached: {obstacle}"));
        sleep(backoff.next_delay()).await;
    }
}

async fn look(
    cluster: &Cluster,
    unique_name: &str,
    attachment: Option<&str>,
) -> Result<Attached, Error> {
    let mut context = BTreeMap::new();
    if let Some(name) = attachment {
        context = attachment_context(cluster, name).await?;
    }

    // The controller takes a volume out of this list before it starts to detach it.
    let node = cluster.require(Object::Node(&cluster.node_name)).await?;
    let mut listed = items(&node["status"]["volumesAttached"]).iter();
    match listed.find(|volume| volume["name"] == unique_name) {
        Some(volume) => {
            let device = text(&volume["devicePath"]).to_owned();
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
