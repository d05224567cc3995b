//! Resolves a volume in a pod spec to its source and to the plugin that handles it.

use nodeplug_util::lock;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::job::{MountJob, Progress};
use crate::migration::{self, InTreePlugin};
use crate::objects::{
    CsiSource, FlexSource, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, Volume,
};
use crate::pods::cluster::ObjectName;
use crate::pods::error::Error;

/// The finalizer that keeps a deleted claim from being removed while a scheduled pod refers to it.
const CLAIM_PROTECTION_FINALIZER: &str = "kubernetes.io/pvc-protection";

pub(super) enum Source {
    Csi(Spec, CsiSource),
    Flex(Spec, FlexSource),
    /// No plugin handles the volume.
    Other,
}

/// A resolved volume, in the form in which the plugin should see it.
pub(super) struct Spec {
    /// The name of the PersistentVolume, or of the pod's volume if there is no PersistentVolume.
    pub(super) name: String,
    /// The PersistentVolume's spec. It has the default values if there is no PersistentVolume.
    pub(super) persistent_spec: PersistentVolumeSpec,
    pub(super) is_persistent: bool,
    pub(super) is_read_only: bool,
    /// The in-tree plugin from which the volume was translated, if any.
    pub(super) migrated_from: Option<InTreePlugin>,
    pub(super) claim: Option<PersistentVolumeClaim>,
}

impl Spec {
    pub(super) fn is_block(&self) -> bool {
        self.persistent_spec.is_block()
    }
}

/// Resolves the job's entry in the pod's `spec.volumes`.
pub(super) async fn resolve(job: &MountJob<'_>) -> Result<Source, Error> {
    let (volume, mut is_read_only) = (job.volume, job.is_read_only);
    let (mut claim, mut persistent_volume) = (None, None);
    if let Some(name) = volume.claim_name(job.pod.name()) {
        (claim, persistent_volume) = Some(fetch_bound_volume(job, &name, volume).await?).unzip();
    }

    let sources = persistent_volume
        .as_ref()
        .map_or(&volume.source, |it| &it.spec.other);
    let migrated_from = migrated_plugin(job, sources).await?;
    if let Some(plugin) = migrated_from {
        // The kubelet does not copy a migrated inline volume's `readOnly` into the CSI call.
        is_read_only &= persistent_volume.is_some();
        persistent_volume = Some(translate(job, plugin, volume, persistent_volume)?);
    }

    let mut spec = Spec {
        name: job.volume_name.to_owned(),
        persistent_spec: PersistentVolumeSpec::default(),
        is_persistent: persistent_volume.is_some(),
        is_read_only,
        migrated_from,
        claim,
    };
    let (csi, flex) = match persistent_volume {
        Some(persistent_volume) => {
            (spec.name, spec.persistent_spec) =
                (persistent_volume.metadata.name, persistent_volume.spec);
            *lock(&job.progress) = Progress {
                volume_name: Some(spec.name.clone()),
                is_block: spec.is_block(),
                ..Progress::default()
            };
            check_node_affinity(job, &spec).await?;
            (
                spec.persistent_spec.csi.take(),
                spec.persistent_spec.flex_volume.take(),
            )
        }
        None => {
            let parse_error = |error| Error::invalid(format!("cannot parse its source: {error}"));
            (
                volume.csi().map_err(parse_error)?,
                volume.flex_volume().map_err(parse_error)?,
            )
        }
    };
    Ok(match (csi, flex) {
        (Some(source), _) => Source::Csi(spec, source),
        (None, Some(source)) => Source::Flex(spec, source),
        (None, None) => Source::Other,
    })
}

/// Returns the in-tree plugin that one of `sources` belongs to, if that plugin is migrated to CSI.
/// `sources` contains the volume's source fields, such as `awsElasticBlockStore`.
async fn migrated_plugin(
    job: &MountJob<'_>,
    sources: &Map<String, Value>,
) -> Result<Option<InTreePlugin>, Error> {
    let has_source = |plugin: InTreePlugin| {
        sources
            .get(plugin.volume_field())
            .is_some_and(|it| !it.is_null())
    };
    match InTreePlugin::find(has_source) {
        Some(plugin) if job.cluster()?.is_migrated(plugin).await? => Ok(Some(plugin)),
        _ => Ok(None),
    }
}

/// Translates an in-tree volume to a CSI PersistentVolume. The input is `persistent_volume` if
/// there is one, and `inline_volume` otherwise.
fn translate(
    job: &MountJob<'_>,
    plugin: InTreePlugin,
    inline_volume: &Volume,
    persistent_volume: Option<PersistentVolume>,
) -> Result<PersistentVolume, Error> {
    let translated = match persistent_volume {
        Some(object) => migration::volume_to_csi(plugin, &object.to_manifest()),
        None => migration::inline_to_csi(
            plugin,
            &json!(inline_volume),
            job.volume_name,
            job.pod.namespace(),
        ),
    };
    let context = || format!("{plugin} is migrated, but the volume cannot be translated");
    let translated = translated.map_err(|error| Error::invalid(error).context(context()))?;
    serde_json::from_value(translated.into_object())
        .map_err(|error| Error::invalid(error).context(context()))
}

/// Checks the PersistentVolume's `nodeAffinity` against the Node's labels.
///
/// A pod that sets `nodeName` bypasses the scheduler. Without this check, a node-local volume could
/// be served from the wrong node's disk. As with the kubelet, a migrated volume is checked after
/// translation.
async fn check_node_affinity(job: &MountJob<'_>, spec: &Spec) -> Result<(), Error> {
    let Some(selector) = spec.persistent_spec.required_affinity() else {
        return Ok(());
    };
    let name = ObjectName::PersistentVolume(&spec.name);
    let cluster = job.cluster()?;
    let node = cluster.read_node_after(Instant::now()).await?;
    // A driver's topology labels are added when it registers, so a retry may succeed.
    selector
        .check_labels(&node.metadata.labels)
        .map_err(|reason| {
            Error::not_ready(format!(
                "the nodeAffinity of {name} does not match the labels of {}: {reason}; run the pod \
                 on a node that matches, or start the driver that sets this label",
                ObjectName::Node(&cluster.node_name)
            ))
        })
}

/// Returns a claim and the PersistentVolume that it is bound to, after running the same checks as the
/// kubelet.
async fn fetch_bound_volume(
    job: &MountJob<'_>,
    claim_name: &str,
    volume: &Volume,
) -> Result<(PersistentVolumeClaim, PersistentVolume), Error> {
    let cluster = job.cluster()?;
    let name = ObjectName::PersistentVolumeClaim(job.pod.namespace(), claim_name);
    let claim: PersistentVolumeClaim = cluster.require(name).await?;
    let (metadata, volume_name) = (&claim.metadata, &claim.spec.volume_name);
    let is_protected = metadata
        .finalizers
        .iter()
        .any(|it| it == CLAIM_PROTECTION_FINALIZER);
    let problem = if volume.is_ephemeral() && !metadata.is_controlled_by(job.pod.uid()) {
        Some("was not created for this pod; delete it, or rename the volume")
    } else if metadata.is_being_deleted() && !is_protected {
        Some("is being deleted")
    } else if !claim.status.is_bound() || volume_name.is_empty() {
        Some("is not bound yet; run `kubectl describe` on it to see why")
    } else {
        None
    };
    if let Some(problem) = problem {
        return Err(Error::not_ready(format!("{name} {problem}")));
    }

    let persistent_name = ObjectName::PersistentVolume(volume_name);
    let persistent_volume: PersistentVolume = cluster.require(persistent_name).await?;
    let bound_claim = persistent_volume.spec.claim_ref.as_ref();
    if bound_claim.is_none_or(|bound| bound.uid != metadata.uid) {
        return Err(Error::not_ready(format!(
            "{persistent_name} is not bound to {name}"
        )));
    }
    check_volume_mode(job, persistent_volume.spec.is_block())?;
    Ok((claim, persistent_volume))
}

fn check_volume_mode(job: &MountJob<'_>, is_block: bool) -> Result<(), Error> {
    let (mode, wrong_field, right_field) = if is_block {
        ("Block", "volumeMounts", "volumeDevices")
    } else {
        ("Filesystem", "volumeDevices", "volumeMounts")
    };
    for container in job.pod.spec().all_containers() {
        let is_misused = if is_block {
            container
                .volume_mounts
                .iter()
                .any(|it| job.all_names.contains(&it.name.as_str()))
        } else {
            container
                .volume_devices
                .iter()
                .any(|it| job.all_names.contains(&it.name.as_str()))
        };
        if is_misused {
            return Err(Error::invalid(format!(
                "its volumeMode is {mode}, but the container {} lists it in {wrong_field}; \
                 move it to {right_field}",
                container.name
            )));
        }
    }
    Ok(())
}
