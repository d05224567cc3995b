//! Mounts and unmounts a pod's CSI volume through the volume manager, which records its state.

use nodeplug::volume::{self, NodeMount};
use nodeplug_util::disk::mount_point;
use tokio::time::Instant;

use super::csi_request::PodCsiVolume;
use super::job::{JobKind, MountJob, ReadyVolume};
use super::ownership::{self, OnUnreadable};
use super::source::Spec;
use super::{attachment, cleanup, expansion, in_use, monitor, paths, sub_path};
use crate::objects::CsiSource;
use crate::pods::error::Error;
use crate::pods::record::{CsiReference, Plugin, VolumeEntry};
use crate::pods::shared::Shared;

/// Mounts, repairs or republishes the volume.
pub(super) async fn mount(
    job: &MountJob<'_>,
    spec: &Spec,
    source: &CsiSource,
) -> Result<ReadyVolume, Error> {
    let volume = job
        .run_until_cancelled(PodCsiVolume::read(job, spec, source))
        .await?;
    if let JobKind::Adopt(existing) = job.kind {
        job.run_until_cancelled(volume.check_existing_mount(existing))
            .await?;
    }
    let mut request = volume.base_request()?;

    let unique_name = volume.unique_name();
    // A volume that is already in use is expanded in the background, where a failure stops no pod.
    let needs_expansion = matches!(job.kind, JobKind::Mount) && expansion::is_due_at_mount(spec);
    let mut reference = CsiReference {
        volume: paths::manager_volume_name(&unique_name),
        name: spec.name.clone(),
        unfinished: volume.requires_republish() || needs_expansion,
        republish: false,
    };
    let entry = VolumeEntry {
        plugin: Plugin::Csi(reference.clone()),
        in_use_as: volume.requires_attachment().then_some(unique_name),
    };
    job.add_to_record(entry.clone()).await?;
    monitor::add_user(job, &reference, false);
    job.shared.monitored.with(&reference.volume, |it| {
        it.is_migrated = spec.migrated_from.is_some();
        it.size = it
            .size
            .or_else(|| spec.claim.as_ref()?.status.capacity.bytes());
    });

    if let Some(unique_name) = &entry.in_use_as {
        let name = volume.attachment_name()?;
        let attaching = async {
            let attached = attachment::mark_in_use_and_wait(job, unique_name, Some(&name)).await;
            attached.map_err(|error| volume.add_attachment_hint(error))
        };
        let attached = timed(
            job,
            spec,
            source,
            "verify_controller_attached_volume",
            job.run_until_cancelled(attaching),
        );
        request = request.publish_context(attached.await?.context);
    }

    let publishing = async {
        // Fetch the service account tokens only after the wait for attachment, so that they are fresh.
        let request = job.run_until_cancelled(volume.add_secrets(request)).await?;
        job.set_step(format!("waiting for {}", source.driver));
        let manager = &job.shared.parts.volumes;
        // A repair stages the volume again for all of its pods.
        for mount in manager
            .get(&reference.volume)
            .iter()
            .flat_map(|it| it.mounts())
        {
            if let Some((uid, dir_name)) = mount.owner().split_once('/') {
                sub_path::unmount_dead(job.shared, uid, dir_name).await?;
            }
        }
        let mount = manager.mount_on_node(&reference.volume, request).await;
        let mount = mount.map_err(Error::from_volume)?;

        let mut warnings = Vec::from_iter(mount.warning().map(String::from));
        if volume.should_apply_fs_group() && !mount.driver_applied_mount_group() {
            let applying = ownership::apply_fs_group(job, mount.path(), OnUnreadable::Fail);
            warnings
                .extend(timed(job, spec, source, "volume_apply_access_control", applying).await?);
        }
        if mount.is_setup_pending() {
            let owner = paths::mount_owner(job.pod.uid(), &spec.name);
            let finished = manager.finish_setup(&reference.volume, &owner).await;
            finished.map_err(Error::from_volume)?;
        }
        if needs_expansion {
            // Most mounts need no expansion, so keep its large future out of theirs.
            Box::pin(expansion::expand_at_mount(job, spec, &reference.volume)).await?;
        }
        Ok(to_ready_volume(&mount, warnings))
    };
    let operation = if spec.is_block() {
        "map_volume"
    } else {
        "volume_mount"
    };
    let ready = timed(job, spec, source, operation, publishing).await?;

    // Setting `republish` in the pod's record starts the background task that repeats the mount. If
    // the volume needs no republishing, the record does not change and nothing is written.
    reference.unfinished = false;
    reference.republish = volume.requires_republish();
    job.update_record(Plugin::Csi(reference.clone())).await?;
    monitor::add_user(job, &reference, true);
    Ok(ready)
}

/// Runs one operation of a mount, and adds its duration to the metrics.
async fn timed<T>(
    job: &MountJob<'_>,
    spec: &Spec,
    source: &CsiSource,
    operation: &str,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let started = Instant::now();
    let result = work.await;
    job.shared.metrics.record_operation(
        operation,
        &source.driver,
        spec.migrated_from.is_some(),
        result.is_ok(),
        started.elapsed(),
    );
    result
}

/// Returns the volume if it is mounted and its `fsGroup` has been applied.
pub(super) async fn existing_mount(
    job: &MountJob<'_>,
    reference: &CsiReference,
) -> Option<ReadyVolume> {
    let manager = &job.shared.parts.volumes;
    let owner = paths::mount_owner(job.pod.uid(), &reference.name);
    let mount = manager.node_mount(&reference.volume, &owner)?;
    let is_ready = !reference.unfinished
        && !mount.is_setup_pending()
        && manager.is_mounted(&reference.volume, &owner).await;
    if is_ready {
        monitor::add_user(job, reference, true);
    }
    is_ready.then(|| to_ready_volume(&mount, Vec::new()))
}

fn to_ready_volume(mount: &NodeMount, warnings: Vec<String>) -> ReadyVolume {
    ReadyVolume {
        driver: mount.driver().to_owned(),
        path: mount.path().to_owned(),
        is_block: mount.is_block(),
        warnings,
    }
}

/// Unmounts the volume, and removes its directories. `in_use_as` is the volume's name in the Node's
/// `volumesInUse`, taken from the pod's record.
pub(super) async fn unmount(
    shared: &Shared,
    uid: &str,
    reference: &CsiReference,
    in_use_as: Option<&str>,
) -> Result<(), Error> {
    let (root, name) = (&shared.settings.root, &reference.name);
    let owner = paths::mount_owner(uid, name);
    let mount = shared.parts.volumes.node_mount(&reference.volume, &owner);
    let targets = match &mount {
        Some(mount) => vec![mount.path().to_owned()],
        // Only the volume manager records whether this is a file system or a block volume. It has
        // no record of this mount, so use the target paths of both modes.
        None => vec![
            paths::csi_target(root, uid, name, false)?,
            paths::csi_target(root, uid, name, true)?,
        ],
    };
    let started = Instant::now();
    let result = unmount_in_manager(shared, &reference.volume, &owner).await;
    if let Some(mount) = mount {
        let operation = if mount.is_block() {
            "unmap_volume"
        } else {
            "volume_unmount"
        };
        let is_migrated = shared
            .monitored
            .with(&reference.volume, |it| it.is_migrated)
            == Some(true);
        shared.metrics.record_operation(
            operation,
            mount.driver(),
            is_migrated,
            result.is_ok(),
            started.elapsed(),
        );
    }
    result?;

    // The volume manager undoes only the mounts that it has records of. A mount remains if its
    // volume record is lost, or if a kubelet created the mount. Return an error in that case. The
    // volume then stays in the pod's record and in `volumesInUse`, so the disk stays attached.
    let mut dirs = targets.clone();
    if let Some(unique_name) = in_use_as
        && let Some((driver, handle)) = paths::parse_csi_unique_name(unique_name)
        && !in_use::is_used_by_volume_manager(shared, unique_name)
    {
        dirs.push(shared.parts.volumes.staging_path(driver, handle));
        dirs.push(paths::block_staging_dir(root, name)?);
    }
    for dir in dirs {
        if mount_point::inspect(&dir)
            .await
            .map_err(Error::node)?
            .is_mounted()
        {
            return Err(Error::node(format!(
                "{} is mounted, but the node has no record of that mount; mount the pod's volumes \
                 again to adopt it, or unmount it manually",
                dir.display()
            )));
        }
    }

    for target in targets {
        cleanup::remove_directories(root, uid, &target).await;
    }
    Ok(())
}

/// Asks the volume manager to undo a mount. It is not an error if the manager does not know the
/// volume.
pub(super) async fn unmount_in_manager(
    shared: &Shared,
    volume: &str,
    owner: &str,
) -> Result<(), Error> {
    match shared.parts.volumes.unmount(volume, owner).await {
        Err(error) if error.kind() != volume::ErrorKind::NotFound => Err(Error::from_volume(error)),
        _ => Ok(()),
    }
}
