//! Resolves a volume in a pod spec to its source and to the plugin that handles it.

use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::job::Job;
use crate::migration::{self, InTreePlugin};
use crate::objects::NodeSelector;
use crate::pods::cluster::Object;
use crate::pods::error::Error;
use crate::pods::json::{is_being_deleted, items, text};

/// The finalizer that keeps a deleted claim from being removed while a scheduled pod refers to it.
const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

pub(super) enum Source {
    Csi(Spec),
    Flex(Spec),
    /// No plugin handles the volume.
    Other,
}

/// A resolved volume, in the form in which the plugin should see it.
pub(super) struct Spec {
    /// The name of the PersistentVolume, or of the pod's volume if there is no PersistentVolume.
    pub(super) name: String,
    /// The PersistentVolume's spec, or the volume from the pod spec. In both, the source is a
    /// field.
    pub(super) fields: Value,
    pub(super) is_persistent: bool,
    pub(super) is_read_only: bool,
    /// The in-tree plugin from which the volume was translated, if any.
    pub(super) migrated_from: Option<InTreePlugin>,
}

impl Spec {
    fn of_persistent(mut volume: Value, is_read_only: bool) -> Self {
        Self {
            name: text(&volume["metadata"]["name"]).to_owned(),
            fields: volume["spec"].take(),
            is_persistent: true,
            is_read_only,
            migrated_from: None,
        }
    }

    pub(super) fn is_block(&self) -> bool {
        self.fields["volumeMode"] == "Block"
    }

    fn into_source(self) -> Source {
        if self.fields["csi"].is_object() {
            Source::Csi(self)
        } else if self.fields["flexVolume"].is_object() {
            Source::Flex(self)
        } else {
            Source::Other
        }
    }
}

/// Returns whether the pod requests the volume as read-only. A PersistentVolume's own `readOnly` is
/// ignored.
pub(super) fn is_read_only(volume: &Value) -> bool {
    let mut sources = volume.as_object().into_iter().flatten();
    sources.any(|(_, source)| source["readOnly"] == true)
}

/// Resolves `volume`, which is the job's entry in the pod's `spec.volumes`.
pub(super) async fn resolve(
    job: &Job<'_>,
    volume: &Value,
    is_read_only: bool,
) -> Result<Source, Error> {
    let mut persistent = None;
    if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
        persistent = Some(bound_volume(job, claim, volume).await?);
    } else if volume["ephemeral"].is_object() {
        let claim = format!("{}-{}", job.pod.name(), job.name);
        persistent = Some(bound_volume(job, &claim, volume).await?);
    }

    let sources = persistent.as_ref().map_or(volume, |object| &object["spec"]);
    let spec = if let Some(plugin) = migration::plugin_of(sources)
        && job.cluster()?.is_migrated(plugin).await?
    {
        let translated = match &persistent {
            Some(object) => migration::volume_to_csi(plugin, object),
            None => migration::inline_to_csi(plugin, volume, job.name, job.pod.namespace()),
        };
        let translated = translated.map_err(|error| {
            Error::permanent(format!(
                "{plugin} is migrated, but the volume cannot be translated: {error}"
            ))
        })?;
        // The kubelet does not copy a migrated inline volume's `readOnly` into the CSI call.
        let is_read_only = is_read_only && persistent.is_some();
        Spec {
            migrated_from: Some(plugin),
            ..Spec::of_persistent(translated.into_object(), is_read_only)
        }
    } else if let Some(object) = persistent {
        Spec::of_persistent(object, is_read_only)
    } else {
        Spec {
            name: job.name.to_owned(),
            fields: volume.clone(),
            is_persistent: false,
            is_read_only,
            migrated_from: None,
        }
    };
    check_node_affinity(job, &spec).await?;
    Ok(spec.into_source())
}

/// Checks the PersistentVolume's `nodeAffinity` against the Node's labels.
///
/// A pod that sets `nodeName` bypasses the scheduler. Without this check, a node-local volume could
/// be served from the wrong node's disk. As with the kubelet, a migrated volume is checked after
/// translation.
async fn check_node_affinity(job: &Job<'_>, spec: &Spec) -> Result<(), Error> {
    let required = &spec.fields["nodeAffinity"]["required"];
    if required.is_null() {
        return Ok(());
    }
    let name = Object::PersistentVolume(&spec.name);
    let selector = NodeSelector::deserialize(required).map_err(|error| {
        Error::permanent(format!("cannot parse the nodeAffinity of {name}: {error}"))
    })?;

    let cluster = job.cluster()?;
    let node = cluster.node_after(Instant::now()).await?;
    // A driver's topology labels are added when it registers, so a retry may succeed.
    selector
        .check_labels(&node.metadata.labels)
        .map_err(|reason| {
            Error::retryable(format!(
                "the nodeAffinity of {name} does not match the labels of {}: {reason}; run the pod \
             on a node that matches, or start the driver that sets this label",
                Object::Node(&cluster.node_name)
            ))
        })
}

/// Returns the PersistentVolume that a claim is bound to, after running the same checks as the
/// kubelet.
async fn bound_volume(job: &Job<'_>, claim_name: &str, volume: &Value) -> Result<Value, Error> {
    let cluster = job.cluster()?;
    let name = Object::Claim(job.pod.namespace(), claim_name);
    let claim = cluster.require(name).await?;
    let volume_name = text(&claim["spec"]["volumeName"]);
    let is_protected = items(&claim["metadata"]["finalizers"]).contains(&CLAIM_PROTECTION.into());
    let problem = if volume["ephemeral"].is_object() && !job.pod.controls(&claim) {
        Some("was not created for this pod; delete it, or rename the volume")
    } else if is_being_deleted(&claim) && !is_protected {
        Some("is being deleted")
    } else if claim["status"]["phase"] != "Bound" || volume_name.is_empty() {
        Some("is not bound yet; run `kubectl describe` on it to see why")
    } else {
        None
    };
    if let Some(problem) = problem {
        return Err(Error::retryable(format!("{name} {problem}")));
    }

    let persistent_name = Object::PersistentVolume(volume_name);
    let persistent = cluster.require(persistent_name).await?;
    if persistent["spec"]["claimRef"]["uid"] != claim["metadata"]["uid"] {
        return Err(Error::retryable(format!(
            "{persistent_name} is not bound to {name}"
        )));
    }
    check_volume_mode(job, &persistent)?;
    Ok(persistent)
}

fn check_volume_mode(job: &Job<'_>, persistent: &Value) -> Result<(), Error> {
    let (mode, wrong_field, right_field) = if persistent["spec"]["volumeMode"] == "Block" {
        ("Block", "volumeMounts", "volumeDevices")
    } else {
        ("Filesystem", "volumeDevices", "volumeMounts")
    };
    for container in job.pod.containers() {
        let mut uses = items(&container[wrong_field]).iter();
        if uses.any(|one| one["name"] == job.name) {
            return Err(Error::permanent(format!(
                "its volumeMode is {mode}, but the container {} lists it in {wrong_field}; \
                 move it to {right_field}",
                text(&container["name"])
            )));
        }
    }
    Ok(())
}
