//! Expands a pod's CSI volume on this node after its claim has been resized, as the kubelet does: right
//! after a mount, and while the volume is mounted.
//!
//! A node's credentials do not allow it to watch claims, so it polls them.

use std::time::Duration;

use nodeplug::volume::NodeExpansion;
use serde_json::Value;
use tokio::time::Instant;

use super::csi_request::{access, fetch_secrets};
use super::job::MountJob;
use super::monitored::User;
use super::resize_status::{self, Expansion, Reporting};
use super::source::{self, Source, Spec};
use super::{mount, paths};
use crate::objects::{CsiSource, PersistentVolumeClaim};
use crate::pods::error::Error;
use crate::pods::events::Subject;
use crate::pods::pending::Purpose;
use crate::pods::shared::{LockKey, Shared};

/// A driver that cannot expand on the node is polled this many times less often. Its claims should
/// never wait for a node, and are read only to report that they do.
const UNSUPPORTED_PERIOD_FACTOR: u32 = 6;

/// Returns whether the claim that was read for a mount waits for an expansion.
pub(super) fn is_due_at_mount(spec: &Spec) -> bool {
    let claim = spec.claim.as_ref();
    claim.is_some_and(|claim| {
        resize_status::find_expansion(claim, &spec.persistent_spec.capacity, None).is_some()
    })
}

/// Expands a volume that has just been published. `volume` is its name in the volume manager.
pub(super) async fn expand_at_mount(
    job: &MountJob<'_>,
    spec: &Spec,
    volume: &str,
) -> Result<(), Error> {
    if let (true, Some(claim)) = (job.is_read_only, &spec.claim) {
        let message = format!(
            "MountVolume.NodeExpandVolume failed for volume {:?}: the pod's claim is read-only",
            spec.name
        );
        for subject in [job.pod.into(), Subject::claim(&claim.metadata)] {
            job.shared
                .events
                .warning(subject, "FileSystemResizeFailed", message.clone());
        }
        return Ok(());
    }
    job.set_step("expanding it");
    // Few mounts get here, so keep this large future out of every mount's own.
    job.run_until_cancelled(Box::pin(expand_if_due(job, volume)))
        .await
}

/// Expands a mounted volume if its claim has been resized. Returns the delay until the next check.
pub(super) async fn check_online(shared: &Shared, volume: &str) -> Result<Duration, Error> {
    let period = shared.settings.resize_period;
    let user = find_writable_user(shared, volume).await;
    let user = user
        .as_ref()
        .and_then(|user| Some((user, user.claim_name.as_ref()?)));

    let may_expand = shared
        .monitored
        .with(volume, |it| !it.needs_unmount_to_expand)
        == Some(true);
    let (Some((user, claim_name)), Some(status), true) =
        (user, shared.parts.volumes.get(volume), may_expand)
    else {
        return Ok(period);
    };
    // As with the kubelet, nothing is reported while the driver is absent.
    let Ok(capabilities) = shared
        .parts
        .csi
        .client(status.driver())
        .node_capabilities()
        .await
    else {
        return Ok(period);
    };

    let claim = shared
        .cluster()?
        .poll_claim(user.pod.namespace(), claim_name)
        .await?;
    if claim.is_some_and(|claim| {
        resize_status::may_be_due(&claim, size_on_node(shared, volume, &claim))
    }) {
        let request =
            shared
                .pending
                .add(Purpose::Volumes, user.pod.to_string(), Some(user.pod.uid()));
        let job = mount::job_for_volume(shared, &user.pod, &user.volume_name, &request)?;
        let result = job
            .run_until_cancelled(Box::pin(expand_if_due(&job, volume)))
            .await;
        // An error that an unmount has caused is not worth reporting.
        if let (Err(error), false) = (result, shared.monitored.ready_users(volume).is_empty()) {
            let prefix = format!(
                "NodeExpandVolume.NodeExpandVolume failed for volume {:?} : ",
                job.name_in_events()
            );
            shared
                .events
                .failure(&user.pod, "VolumeResizeFailed", &prefix, &error);
            return Err(error.context(format!(
                "cannot expand the volume {} of {}",
                user.volume_name, user.pod
            )));
        }
    }
    Ok(if capabilities.expands() {
        period
    } else {
        period * UNSUPPORTED_PERIOD_FACTOR
    })
}

/// Returns a user through whose mount the volume can be expanded.
async fn find_writable_user(shared: &Shared, volume: &str) -> Option<User> {
    for user in shared.monitored.ready_users(volume) {
        if !user.is_read_only
            && shared
                .parts
                .volumes
                .check_mount(volume, &user.owner)
                .await
                .is_ok()
        {
            return Some(user);
        }
    }
    None
}

/// Returns the volume's size on this node. Until the node has expanded the volume, that is the
/// capacity that its claim had when it was first seen.
pub(super) fn size_on_node(
    shared: &Shared,
    volume: &str,
    claim: &PersistentVolumeClaim,
) -> Option<u64> {
    let capacity = claim.status.capacity.bytes()?;
    shared
        .monitored
        .with(volume, |it| *it.size.get_or_insert(capacity))
}

async fn expand_if_due(job: &MountJob<'_>, volume: &str) -> Result<(), Error> {
    // Read the claim with the lock held, so that of several pods only the first calls the driver.
    let _guard = job.shared.lock(LockKey::Expansion(volume.to_owned())).await;
    let Source::Csi(mut spec, source) = source::resolve(job).await? else {
        return Ok(());
    };
    let is_same_volume = paths::manager_volume_name(&paths::csi_unique_name(
        &source.driver,
        &source.volume_handle,
    )) == volume;
    let Some(claim) = spec.claim.take().filter(|_| is_same_volume) else {
        return Ok(());
    };
    let size = size_on_node(job.shared, volume, &claim);
    let Some(expansion) =
        resize_status::find_expansion(&claim, &spec.persistent_spec.capacity, size)
    else {
        return Ok(());
    };

    let started = Instant::now();
    let result = Attempt {
        job,
        volume,
        spec: &spec,
        source: &source,
        claim,
        expansion,
    }
    .run()
    .await;
    job.shared.metrics.record_operation(
        "volume_fs_resize",
        &source.driver,
        spec.migrated_from.is_some(),
        result.is_ok(),
        started.elapsed(),
    );
    result
}

/// One attempt to expand a volume.
struct Attempt<'a> {
    job: &'a MountJob<'a>,
    volume: &'a str,
    spec: &'a Spec,
    source: &'a CsiSource,
    claim: PersistentVolumeClaim,
    expansion: Expansion,
}

impl Attempt<'_> {
    async fn run(mut self) -> Result<(), Error> {
        let (shared, reporting) = (self.job.shared, self.expansion.reporting);
        if reporting == Reporting::Full {
            self.patch_status(resize_status::started(&self.claim))
                .await?;
        }
        let secrets =
            match fetch_secrets(self.job, self.source.node_expand_secret_ref.as_ref()).await {
                Ok(secrets) => secrets.into_iter().collect(),
                Err(error) => return self.fail(error, false).await,
            };

        let size = self.expansion.size.bytes().unwrap_or_default();
        let owner = paths::mount_owner(self.job.pod.uid(), &self.spec.name);
        let expanding = shared.parts.volumes.expand_on_node(
            self.volume,
            &owner,
            access(self.spec, self.source),
            size,
            secrets,
        );
        match expanding.await.map_err(Error::from_volume)? {
            NodeExpansion::Done => self.finish().await,
            NodeExpansion::Unsupported if reporting == Reporting::Full => {
                let error = format!(
                    "the claim waits for this node, but {} does not have the node capability EXPAND_VOLUME",
                    self.source.driver
                );
                self.fail(Error::plugin_failed(error), false).await
            }
            NodeExpansion::NeedsUnmount(error) => {
                // The claim's condition says so, and the pod may use the volume at its old size.
                let _ = self.fail(Error::plugin_failed(error), false).await;
                shared
                    .monitored
                    .with(self.volume, |it| it.needs_unmount_to_expand = true);
                Ok(())
            }
            NodeExpansion::Infeasible(error) => self.fail(Error::plugin_failed(error), true).await,
            NodeExpansion::Failed(error) => self.fail(Error::plugin_failed(error), false).await,
            _ => {
                shared
                    .monitored
                    .with(self.volume, |it| it.size = Some(size));
                Ok(())
            }
        }
    }

    async fn finish(&mut self) -> Result<(), Error> {
        let (shared, size) = (self.job.shared, self.expansion.size.clone());
        shared
            .monitored
            .with(self.volume, |it| it.size = size.bytes());
        if self.expansion.reporting != Reporting::Nothing {
            self.patch_status(resize_status::finished(&self.claim, &size))
                .await?;
        }
        let message = format!(
            "MountVolume.NodeExpandVolume succeeded for volume {:?} {}",
            self.spec.name,
            self.job.cluster()?.node_name
        );
        for subject in [self.job.pod.into(), Subject::claim(&self.claim.metadata)] {
            shared
                .events
                .normal(subject, "FileSystemResizeSuccessful", message.clone());
        }
        Ok(())
    }

    /// Writes `error` to the claim's status, and returns it.
    async fn fail(&mut self, error: Error, is_infeasible: bool) -> Result<(), Error> {
        if self.expansion.reporting == Reporting::Full {
            let now = self.job.cluster()?.now();
            let patch = resize_status::failed(
                &self.claim,
                &self.expansion.size,
                &error.to_string(),
                is_infeasible,
                &now,
            );
            // If this fails, the claim still waits for the node, and the next attempt reports again.
            let _ = self.patch_status(patch).await;
        }
        Err(error)
    }

    async fn patch_status(&mut self, patch: Vec<Value>) -> Result<(), Error> {
        if !patch.is_empty() {
            self.claim = self
                .job
                .cluster()?
                .patch_claim_status(&self.claim.metadata, patch)
                .await?;
        }
        Ok(())
    }
}
