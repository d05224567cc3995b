//! Waits until the attach/detach controller has attached a volume to this node.
//!
//! This module polls, because a node's credentials do not allow it to watch VolumeAttachments. All
//! waiting volumes share their reads of the Node, so that they cannot use up the API request budget
//! that other pods need.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use nodeplug_util::backoff::Backoff;
use nodeplug_util::lock;
use tokio::time::{Instant, sleep};

use super::in_use;
use super::job::MountJob;
use crate::objects::{Node, VolumeAttachment};
use crate::pods::cluster::{Cluster, ObjectName};
use crate::pods::error::Error;

const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_secs(1));
const VOLUME_ATTACHMENTS_PATH: &str = "/apis/storage.k8s.io/v1/volumeattachments";

pub(super) struct AttachmentInfo {
    /// The volume's `devicePath` in the Node's `volumesAttached`.
    pub(super) device: String,
    /// The publish context that a CSI driver's controller returned for the volume.
    pub(super) context: BTreeMap<String, String>,
}

/// Adds the volume to the Node's `volumesInUse`, and waits until it is attached or the attach
/// deadline expires.
///
/// `unique_name` is the volume's name in the Node's status, and must already be in the pod's
/// record. For a CSI volume, `attachment_name` is the name of its VolumeAttachment.
pub(super) async fn mark_in_use_and_wait(
    job: &MountJob<'_>,
    unique_name: &str,
    attachment_name: Option<&str>,
) -> Result<AttachmentInfo, Error> {
    in_use::add(job.shared, unique_name).await?;

    let deadline = job.shared.settings.attach_deadline;
    let cluster = job.cluster()?;
    let started = Instant::now();
    let mut last_check = started;
    let mut backoff = POLL_BACKOFF;
    loop {
        let is_last_try = started.elapsed() >= deadline;
        let wants_details = is_last_try || cluster.client.has_spare_budget();
        let node = cluster.read_node_after(last_check).await;
        last_check = Instant::now();
        lock(&job.progress).is_waiting_for_attachment = node.as_ref().is_ok_and(|node| {
            !node
                .status
                .volumes_attached
                .iter()
                .any(|volume| volume.name == unique_name)
        });
        let result = match node {
            Ok(node) => {
                check_attached(cluster, &node, unique_name, attachment_name, wants_details).await
            }
            Err(error) => Err(error),
        };

        match result {
            Ok(attached) => return Ok(attached),
            Err(reason) if is_last_try => {
                return Err(reason.context(format!("it is not attached after {deadline:?}")));
            }
            Err(reason) => job.set_step(format!("waiting to be attached: {reason}")),
        }
        let remaining = deadline.saturating_sub(started.elapsed());
        sleep(backoff.next_delay().min(remaining)).await;
    }
}

/// Checks once whether the volume is attached.
///
/// While the Node does not list the volume, the VolumeAttachment can only explain the delay, so it
/// is fetched only if `wants_details` is set.
async fn check_attached(
    cluster: &Cluster,
    node: &Node,
    unique_name: &str,
    attachment_name: Option<&str>,
    wants_details: bool,
) -> Result<AttachmentInfo, Error> {
    // The VolumeAttachment alone does not prove that the volume is safe to mount. The controller
    // removes a volume from `volumesAttached` before it starts to detach the volume, so the volume
    // must also be in that list.
    let mut attached = node.status.volumes_attached.iter();
    let listed = attached.find(|volume| volume.name == unique_name);

    let mut context = BTreeMap::new();
    if let Some(name) = attachment_name
        && (listed.is_some() || wants_details)
    {
        context = read_publish_context(cluster, name).await?;
    }
    match listed {
        Some(volume) => {
            let device = volume.device_path.clone();
            Ok(AttachmentInfo { device, context })
        }
        None => Err(Error::not_ready(format!(
            "the controller has not listed {unique_name} in the Node's volumesAttached"
        ))),
    }
}

async fn read_publish_context(
    cluster: &Cluster,
    name: &str,
) -> Result<BTreeMap<String, String>, Error> {
    let path = format!("{VOLUME_ATTACHMENTS_PATH}/{name}");
    let object_name = ObjectName::VolumeAttachment(name);
    let problem = match cluster.client.send(Method::GET, &path, None).await {
        Ok(Some(json)) => {
            let VolumeAttachment {
                metadata, status, ..
            } = object_name.parse(json)?;
            match status.attach_error {
                _ if metadata.is_being_deleted() => "is being deleted".to_owned(),
                _ if status.attached => return Ok(status.attachment_metadata),
                Some(error) if !error.message.is_empty() => {
                    format!("has failed: {}", error.message)
                }
                _ => "is not attached yet; check that the driver's attacher is running".to_owned(),
            }
        }
        Err(error) if error.should_retry() => {
            return Err(Error::from_api(error).context(format!("{object_name} cannot be read")));
        }
        // With a node's credentials, a request for a missing VolumeAttachment is rejected.
        _ => "does not exist, or this node may not read it; see the pod's events".to_owned(),
    };
    Err(Error::not_ready(format!("{object_name} {problem}")))
}
