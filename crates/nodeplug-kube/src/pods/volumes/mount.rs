//! Mounts all volumes of a pod. The caller must hold the lock for the pod's volumes.

use futures_util::future::join_all;

use super::job::{MountJob, ReadyVolume};
use super::results::{FailedVolume, MountedVolume, Volumes};
use super::source::{self, Source};
use super::{csi, flex};
use crate::objects::Volume;
use crate::pods::error::Error;
use crate::pods::pending::PendingRequest;
use crate::pods::pod::Pod;
use crate::pods::record::{Plugin, Record};
use crate::pods::shared::Shared;

/// The volumes of one pod that refer to the same PersistentVolumeClaim. A mount's path is derived
/// from the name of the PersistentVolume, so these volumes share one mount. A volume without a
/// claim is in a group of its own.
type Group<'a> = Vec<&'a Volume>;

pub(in crate::pods) async fn mount(
    shared: &Shared,
    pod: &Pod,
    request: &PendingRequest,
) -> Result<Volumes, Error> {
    request.check_not_cancelled()?;
    // Do not mount for a terminated pod. The attach/detach controller detaches its volumes, and the
    // agent may have unmounted them already, so a new mount might never be removed.
    if pod.has_terminated() {
        let phase = &pod.status().phase;
        return Err(Error::invalid(format!(
            "{pod} has terminated: its phase is {phase}"
        )));
    }
    shared.records.ensure_loaded(pod.uid()).await?;
    let cancel_unmount = |record: &mut Record| record.unmounting = false;
    shared.records.edit(pod.uid(), cancel_unmount).await?;

    let groups = group_volumes_by_claim(pod);
    let results = join_all(groups.iter().map(async |group| {
        let job = new_job(shared, pod, group, request);
        match existing_mount(&job).await {
            Some(mounted) => Ok(Some(mounted)),
            None => mount_group(&job, group).await,
        }
    }));
    let results = results.await;

    let mut volumes = Volumes {
        mounted: Vec::new(),
        failed: Vec::new(),
        others: Vec::new(),
    };
    for volume in &pod.spec().volumes {
        let mut groups_and_results = groups.iter().zip(&results);
        if let Some((_, result)) = groups_and_results.find(|(group, _)| group.contains(&volume)) {
            add_result(&mut volumes, volume, result);
        }
    }
    Ok(volumes)
}

/// Republishes the pod's volumes whose drivers set `requiresRepublish`.
pub(super) async fn republish(
    shared: &Shared,
    pod: &Pod,
    record: &Record,
    request: &PendingRequest,
) -> Result<(), Error> {
    let groups = group_volumes_by_claim(pod);
    let results = groups.iter().map(async |group| {
        let job = new_job(shared, pod, group, request);
        match record.volumes.get(job.volume_name) {
            Some(volume) if volume.needs_republishing() => {
                let result = mount_group(&job, group).await.map(drop);
                result.map_err(|error| error.context(format!("volume {}", job.volume_name)))
            }
            _ => Ok(()),
        }
    });
    Error::join(join_all(results).await)
}

fn group_volumes_by_claim(pod: &Pod) -> Vec<Group<'_>> {
    let claim_name = |volume: &Volume| volume.claim_name(pod.name());
    let mut groups: Vec<Group<'_>> = Vec::new();
    for volume in &pod.spec().volumes {
        let claim = claim_name(volume);
        let has_same_claim =
            |group: &&mut Group<'_>| claim.is_some() && claim_name(group[0]) == claim;
        match groups.iter_mut().find(has_same_claim) {
            Some(group) => group.push(volume),
            None => groups.push(vec![volume]),
        }
    }
    groups
}

fn new_job<'a>(
    shared: &'a Shared,
    pod: &'a Pod,
    group: &Group<'a>,
    request: &'a PendingRequest,
) -> MountJob<'a> {
    MountJob {
        shared,
        pod,
        volume_name: &group[0].name,
        all_names: group.iter().map(|volume| volume.name.as_str()).collect(),
        request,
    }
}

/// Returns the volume's mount if it is already ready for use. Calls neither the API server nor the
/// driver.
async fn existing_mount(job: &MountJob<'_>) -> Option<ReadyVolume> {
    match job.recorded_volume()?.plugin {
        Plugin::Csi(reference) => csi::existing_mount(job, &reference).await,
        Plugin::Flex(mount) => flex::existing_mount(mount).await,
    }
}

/// Mounts one group of volumes. Returns `None` if no plugin handles the volume.
async fn mount_group(job: &MountJob<'_>, group: &Group<'_>) -> Result<Option<ReadyVolume>, Error> {
    let is_read_only = group.iter().all(|volume| volume.is_read_only());
    let resolve_source = source::resolve(job, group[0], is_read_only);
    match job.run_until_cancelled(resolve_source).await? {
        Source::Csi(spec, source) => csi::mount(job, &spec, &source).await.map(Some),
        Source::Flex(spec, source) => flex::mount(job, &spec, &source).await.map(Some),
        Source::Other => Ok(None),
    }
}

fn add_result(volumes: &mut Volumes, volume: &Volume, result: &Result<Option<ReadyVolume>, Error>) {
    let name = volume.name.clone();
    match result {
        Ok(Some(mounted)) => volumes.mounted.push(MountedVolume {
            name,
            driver: mounted.driver.clone(),
            path: mounted.path.clone(),
            read_only: volume.is_read_only(),
            block: mounted.is_block,
            warnings: mounted.warnings.clone(),
        }),
        Ok(None) => volumes.others.push(name),
        Err(error) => {
            let error = error.clone();
            volumes.failed.push(FailedVolume { name, error });
        }
    }
}
