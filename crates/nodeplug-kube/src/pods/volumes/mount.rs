//! Mounts all volumes of a pod. The caller must hold the lock for the pod's volumes.

use std::sync::Mutex;

use futures_util::future::join_all;

use super::existing::ExistingMount;
use super::job::{JobKind, MountJob, ReadyVolume};
use super::results::{FailedVolume, MountedVolume, Volumes};
use super::source::{self, Source};
use super::{csi, flex, monitor, paths};
use crate::objects::Volume;
use crate::pods::error::Error;
use crate::pods::pending::{PendingRequest, Purpose};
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
    begin(shared, pod, request).await?;

    let groups = group_volumes_by_claim(pod);
    let results = join_all(groups.iter().map(async |group| {
        let job = new_job(shared, pod, group, request);
        match existing_mount(&job).await {
            Some(mounted) => Ok(Some(mounted)),
            None => mount_group(&job).await,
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

/// Takes over one CSI volume that the agent has mounted.
pub(in crate::pods) async fn adopt(
    shared: &Shared,
    pod: &Pod,
    name: &str,
    existing: &ExistingMount,
    request: &PendingRequest,
) -> Result<(), Error> {
    begin(shared, pod, request).await?;
    let mut job = job_for_volume(shared, pod, name, request)?;
    job.kind = JobKind::Adopt(existing);
    match job.run_until_cancelled(source::resolve(&job)).await? {
        Source::Csi(spec, source) => Box::pin(csi::mount(&job, &spec, &source)).await.map(drop),
        _ => Err(Error::invalid("only a CSI volume can be adopted")),
    }
}

async fn begin(shared: &Shared, pod: &Pod, request: &PendingRequest) -> Result<(), Error> {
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
    shared.records.edit(pod.uid(), cancel_unmount).await
}

/// Starts the background checks of the volumes that were mounted before a restart.
pub(super) fn monitor_recorded_volumes(shared: &Shared, pod: &Pod) {
    if shared
        .records
        .get(pod.uid())
        .is_none_or(|record| record.unmounting)
    {
        return;
    }
    let request = shared
        .pending
        .add(Purpose::Volumes, pod.to_string(), Some(pod.uid()));
    for group in group_volumes_by_claim(pod) {
        let job = new_job(shared, pod, &group, &request);
        if let Some(Plugin::Csi(reference)) = job.recorded_volume().map(|entry| entry.plugin) {
            let owner = paths::mount_owner(pod.uid(), &reference.name);
            let has_mount = shared
                .parts
                .volumes
                .node_mount(&reference.volume, &owner)
                .is_some();
            monitor::add_user(&job, &reference, has_mount && !reference.unfinished);
        }
    }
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
        let mut job = new_job(shared, pod, group, request);
        job.kind = JobKind::Republish;
        match record.volumes.get(job.volume_name) {
            Some(volume) if volume.needs_republishing() => {
                let result = mount_group(&job).await.map(drop);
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

/// Returns the job for the mount that the pod's volume `name` belongs to.
pub(super) fn job_for_volume<'a>(
    shared: &'a Shared,
    pod: &'a Pod,
    name: &str,
    request: &'a PendingRequest,
) -> Result<MountJob<'a>, Error> {
    let mut groups = group_volumes_by_claim(pod).into_iter();
    match groups.find(|group| group.iter().any(|volume| volume.name == name)) {
        Some(group) => Ok(new_job(shared, pod, &group, request)),
        None => Err(Error::invalid(format!(
            "{pod} has no volume named {name:?}"
        ))),
    }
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
        volume: group[0],
        volume_name: &group[0].name,
        is_read_only: group.iter().all(|volume| volume.is_read_only()),
        kind: JobKind::Mount,
        progress: Mutex::default(),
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
async fn mount_group(job: &MountJob<'_>) -> Result<Option<ReadyVolume>, Error> {
    let result = match job.run_until_cancelled(source::resolve(job)).await {
        Ok(Source::Csi(spec, source)) => csi::mount(job, &spec, &source).await.map(Some),
        Ok(Source::Flex(spec, source)) => flex::mount(job, &spec, &source).await.map(Some),
        Ok(Source::Other) => Ok(None),
        Err(error) => Err(error),
    };
    result.inspect_err(|error| job.report_failure(error))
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
