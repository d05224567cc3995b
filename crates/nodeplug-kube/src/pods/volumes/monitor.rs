//! Schedules the periodic checks of mounted CSI volumes: for a resize, and of their usage.
//!
//! Each check of each volume is a job of its own, so a driver that hangs delays nothing else.

use std::convert::Infallible;
use std::time::Duration;

use nodeplug_util::Interrupted;
use nodeplug_util::backoff::Backoff;
use nodeplug_util::retry::{Job, Outcome};

use super::job::MountJob;
use super::monitored::User;
use super::{expansion, mount, paths, stats};
use crate::objects;
use crate::pods::cluster::ObjectName;
use crate::pods::error::Error;
use crate::pods::pod::Pod;
use crate::pods::record::{CsiReference, Plugin};
use crate::pods::shared::{LockKey, Shared};

const READ_POD_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
/// The kubelet's longest delay before it retries a failed operation.
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(in crate::pods) enum Check {
    /// After a restart, reads the pod with this UID to learn the claims of its volumes.
    ReadPod(String),
    /// Expands the volume with this name in the volume manager, if its claim has been resized.
    Resize(String),
    Measure(String),
}

/// Adds the job's pod to the users of a volume. The checks start once a user is ready.
pub(super) fn add_user(job: &MountJob<'_>, reference: &CsiReference, is_ready: bool) {
    let volume = reference.volume.as_str();
    let user = User {
        owner: paths::mount_owner(job.pod.uid(), &reference.name),
        pod: job.pod.clone(),
        volume_name: job.volume_name.to_owned(),
        claim_name: job.volume.claim_name(job.pod.name()),
        is_read_only: job.is_read_only,
        is_ready,
    };
    let has_claim = user.claim_name.is_some();
    job.shared.monitored.add_user(volume, user);
    if is_ready {
        job.shared
            .checks
            .schedule(Check::Measure(volume.to_owned()));
    }
    if is_ready && has_claim {
        job.shared.checks.schedule(Check::Resize(volume.to_owned()));
    }
}

pub(super) async fn run(shared: &Shared) -> Infallible {
    shared
        .records
        .for_each(|record| shared.checks.schedule(Check::ReadPod(record.uid.clone())));
    let create_job = |check: Check| {
        let job = CheckJob {
            shared,
            check,
            failures: 0,
            last_error: None,
        };
        job.is_needed().then_some(job)
    };
    shared.checks.run(create_job).await
}

struct CheckJob<'a> {
    shared: &'a Shared,
    check: Check,
    /// The number of consecutive attempts that have failed.
    failures: u32,
    /// An error is logged only if it differs from this one.
    last_error: Option<Error>,
}

impl CheckJob<'_> {
    fn is_needed(&self) -> bool {
        match &self.check {
            Check::ReadPod(uid) => {
                self.shared.cluster().is_ok() && has_unmonitored_volume(self.shared, uid)
            }
            Check::Resize(volume) | Check::Measure(volume) => {
                self.shared
                    .monitored
                    .with(volume, |it| it.ready_users().next().is_some())
                    == Some(true)
            }
        }
    }
}

impl Job for CheckJob<'_> {
    fn backoff(&self) -> Backoff {
        let settings = &self.shared.settings;
        // Only the first delay of a periodic check comes from here.
        let delay = match self.check {
            Check::ReadPod(_) => return READ_POD_BACKOFF,
            Check::Resize(_) => settings.resize_period,
            Check::Measure(_) => settings.resize_period.min(settings.stats_period),
        };
        Backoff::new(delay, delay)
    }

    async fn attempt(&mut self) -> Result<Outcome, Interrupted> {
        if !self.is_needed() {
            return Ok(Outcome::Finished);
        }
        let (shared, settings) = (self.shared, &self.shared.settings);
        let result = match &self.check {
            Check::ReadPod(uid) => read_pod(shared, uid).await.map(|()| Outcome::Finished),
            Check::Resize(volume) => expansion::check_online(shared, volume)
                .await
                .map(Outcome::RetryAfter),
            Check::Measure(volume) => {
                stats::measure(shared, volume).await;
                Ok(Outcome::RetryAfter(settings.stats_period))
            }
        };
        let error = match result {
            Ok(outcome) => {
                (self.failures, self.last_error) = (0, None);
                return Ok(outcome);
            }
            Err(error) => error,
        };

        if self.last_error.as_ref() != Some(&error) {
            tracing::warn!("{error}");
        }
        let backoff = Backoff::new(
            settings.resize_period,
            LONGEST_RETRY_DELAY.max(settings.resize_period),
        );
        let delay = backoff.delay_after_failures(self.failures);
        (self.failures, self.last_error) = (self.failures.saturating_add(1), Some(error));
        Ok(match self.check {
            Check::ReadPod(_) => Outcome::Retry,
            _ => Outcome::RetryAfter(delay),
        })
    }
}

fn has_unmonitored_volume(shared: &Shared, uid: &str) -> bool {
    let Some(record) = shared.records.get(uid).filter(|record| !record.unmounting) else {
        return false;
    };
    record.volumes.iter().any(|(name, entry)| {
        matches!(&entry.plugin, Plugin::Csi(reference) if !shared.monitored.has_user(&reference.volume, uid, name))
    })
}

async fn read_pod(shared: &Shared, uid: &str) -> Result<(), Error> {
    let Some(record) = shared.records.get(uid) else {
        return Ok(());
    };
    let cluster = shared.cluster()?;
    cluster.wait_for_background_budget().await;
    let object = cluster
        .find::<objects::Pod>(ObjectName::Pod(&record.namespace, &record.name))
        .await?;
    if let Some(object) = object.filter(|object| object.metadata.uid == uid) {
        let _guard = shared.lock(LockKey::VolumesOfPod(uid.to_owned())).await;
        mount::monitor_recorded_volumes(shared, &Pod::from_object(object)?);
    }
    Ok(())
}
