//! Mounts all volumes of a pod. The caller must hold the lock for the pod's volumes.

use futures_util::future::join_all;

use super::job::{Job, Mounted};
use super::results::{FailedVolume, MountedVolume, Volumes};
use super::source::{self, Source};
use super::{csi, flex};
use crate::objects::Volume;
use crate::pods::error::Error;
use crate::pods::pending::PendingRequest;
use crate::pods::pod::Pod;
use crate::pods::record::{Plugin, Record};
use crate::pods::shared::Shared;

/// The volumes of one pod that refer to the same claim. They have the same path, so they share a
/// mount.
type Group<'a> = Vec<&'a Volume>;

pub(in crate::pods) async fn mount(
    shared: &Shared,
    pod: &Pod,
    request: &PendingRequest,
) -> Result<Volumes, Error> {
    request.check()?;
    // Do not mount for a terminated pod. The attach/detach controller detaches its volumes, and the
    // agent may have unmounted the pod already, so a new mount might never be removed.
    if pod.has_terminated() {
        let phase = &pod.status().phase;
        return Err(Error::invalid(format!(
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
    for volume in &pod.spec().volumes {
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
    let claim_of = |volume: &Volume| volume.claim_name(pod.name());
    let mut groups: Vec<Group<'_>> = Vec::new();
    for volume in &pod.spec().volumes {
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
        name: &group[0].name,
        request,
    }
}

/// Returns the volume if it is ready, without a call to the API server or the driver.
async fn existing_mount(job: &Job<'_>) -> Option<Mounted> {
    match job.recorded()?.plugin {
        Plugin::Csi(reference) => csi::existing_mount(job, &reference).await,
        Plugin::Flex(mount) => flex::existing_mount(mount).await,
    }
}

/// Mounts one group of volumes. Returns `None` if no plugin handles the volume.
async fn mount_group(job: &Job<'_>, group: &Group<'_>) -> Result<Option<Mounted>, Error> {
    let is_read_only = group.iter().all(|volume| volume.is_read_only());
    let resolving = source::resolve(job, group[0], is_read_only);
    match job.cancellable(resolving).await? {
        Source::Csi(spec, source) => csi::mount(job, &spec, &source).await.map(Some),
        Source::Flex(spec, source) => flex::mount(job, &spec, &source).await.map(Some),
        Source::Other => Ok(None),
    }
}

fn report(volumes: &mut Volumes, volume: &Volume, result: &Result<Option<Mounted>, Error>) {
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
