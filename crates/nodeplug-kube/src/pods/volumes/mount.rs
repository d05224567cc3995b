//! Mounts all volumes of a pod. The caller must hold the lock for the pod's volumes.

use futures_util::future::join_all;
use serde_json::Value;

use super::job::{Job, Mounted};
use super::results::{FailedVolume, MountedVolume, Volumes};
use super::source::{self, Source};
use super::{csi, flex};
use crate::pods::error::Error;
use crate::pods::json::{items, text};
use crate::pods::pending::PendingRequest;
use crate::pods::pod::Pod;
use crate::pods::record::{Plugin, Record, VolumeRecord};
use crate::pods::shared::Shared;

/// The volumes of one pod that refer to the same claim. They have the same path, so they share a
/// mount.
type Group<'a> = Vec<&'a Value>;

pub(in crate::pods) async fn mount(
    shared: &Shared,
    pod: &Pod,
    request: &PendingRequest,
) -> Result<Volumes, Error> {
    request.check()?;
    // The controller detaches the volumes of a terminated pod, and the agent might never unmount
    // the pod again.
    if let Some(phase) = pod.terminal_phase() {
        return Err(Error::permanent(format!(
            "{pod} has terminated: its phase is {phase}"
        )));
    }
    shared.records.check(pod.uid()).await?;
    let cancel_unmount = |record: &mut Record| record.unmounting = false;
    shared.records.edit(pod.uid(), cancel_unmount).await?;

    let groups = groups_of(pod);
    let results = join_all(groups.iter().map(async |group| {
        let job = job_for(shared, pod, group, request);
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
    for volume in items(&pod.spec()["volumes"]) {
        let mut all = groups.iter().zip(&results);
        if let Some((_, result)) = all.find(|(group, _)| group.contains(&volume)) {
            report(&mut volumes, volume, result);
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
    let groups = groups_of(pod);
    let results = groups.iter().map(async |group| {
        let job = job_for(shared, pod, group, request);
        match record.volumes.get(job.name) {
            Some(volume) if volume.needs_republishing() => {
                let result = mount_group(&job, group).await.map(drop);
                result.map_err(|error| error.context(format!("volume {}", job.name)))
            }
            _ => Ok(()),
        }
    });
    Error::join(join_all(results).await)
}

fn groups_of(pod: &Pod) -> Vec<Group<'_>> {
    fn claim_of(volume: &Value) -> Option<&str> {
        volume["persistentVolumeClaim"]["claimName"].as_str()
    }

    let mut groups: Vec<Group<'_>> = Vec::new();
    for volume in items(&pod.spec()["volumes"]) {
        let claim = claim_of(volume);
        let has_claim = |group: &&mut Group<'_>| claim.is_some() && claim_of(group[0]) == claim;
        match groups.iter_mut().find(has_claim) {
            Some(group) => group.push(volume),
            None => groups.push(vec![volume]),
        }
    }
    groups
}

fn job_for<'a>(
    shared: &'a Shared,
    pod: &'a Pod,
    group: &Group<'a>,
    request: &'a PendingRequest,
) -> Job<'a> {
    Job {
        shared,
        pod,
        name: text(&group[0]["name"]),
        request,
    }
}

async fn existing_mount(job: &Job<'_>) -> Option<Mounted> {
    let mut pod = job.shared.records.get(job.pod.uid())?;
    let record = pod.volumes.remove(job.name)?;
    let is_ready = record.ready && !record.fs_group_pending && job.is_mounted(&record).await;
    let warnings = Vec::new();
    is_ready.then_some(Mounted { record, warnings })
}

/// Mounts one group of volumes. Returns `None` if no plugin handles the volume.
async fn mount_group(job: &Job<'_>, group: &Group<'_>) -> Result<Option<Mounted>, Error> {
    let is_read_only = group.iter().all(|volume| source::is_read_only(volume));
    let resolving = source::resolve(job, group[0], is_read_only);
    let mounted = match job.cancellable(resolving).await? {
        Source::Csi(spec) => csi::mount(job, &spec).await?,
        Source::Flex(spec) => flex::mount(job, &spec).await?,
        Source::Other => return Ok(None),
    };

    job.record_ready().await?;
    Ok(Some(mounted))
}

fn report(volumes: &mut Volumes, volume: &Value, result: &Result<Option<Mounted>, Error>) {
    let name = text(&volume["name"]).to_owned();
    match result {
        Ok(Some(Mounted { record, warnings })) => {
            let VolumeRecord { driver, path, .. } = record.clone();
            volumes.mounted.push(MountedVolume {
                name,
                driver,
                path,
                read_only: source::is_read_only(volume),
                block: matches!(record.plugin, Plugin::Csi { block: true, .. }),
                warnings: warnings.clone(),
            });
        }
        Ok(None) => volumes.others.push(name),
        Err(error) => {
            let error = error.clone();
            volumes.failed.push(FailedVolume { name, error });
        }
    }
}
