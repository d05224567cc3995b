//! Performs the I/O that the state machine asks for, on a locked volume.

use std::path::Path;
use std::time::Duration;

use super::error::Error;
use super::fs_ops::{self, Content};
use super::health::MountChecker;
use super::locking::VolumeGuard;
use super::machine::{Call, Effects, Health, Mount, MountKind, Phase, RequiredSteps, Volume};
use super::{calls, in_use, reconcile};
use crate::runtime::may_log;

/// The deadline for the health check of an existing mount, when its owner requests that mount
/// again.
const MOUNT_CHECK_DEADLINE: Duration = Duration::from_secs(10);

impl Effects for VolumeGuard {
    fn volume(&self) -> &Volume {
        &self.entry.volume
    }

    fn volume_mut(&mut self) -> &mut Volume {
        &mut self.entry.volume
    }

    async fn required_steps(&self) -> Result<RequiredSteps, Error> {
        let (shared, volume) = (self.shared(), self.volume());
        let client = shared.client(&volume.driver).await;
        let default_staging = || {
            shared
                .layout
                .staging_dir(&volume.driver, &volume.csi.handle)
        };
        let mut required = RequiredSteps::default();

        // A node-only volume is one for which the host calls only the node service. Another
        // component attaches it, so the controller service is not queried.
        if let Some(request) = &self.node_request {
            let capabilities = client
                .node_capabilities()
                .await
                .map_err(Error::from_csi_error)?;
            if capabilities.stages && !request.is_inline {
                required.staging = Some(request.staging.clone().unwrap_or_else(default_staging));
            }
            return Ok(required);
        }

        let capabilities = client.capabilities().await.map_err(Error::from_csi_error)?;
        if capabilities.attaches() {
            required.node_id = Some(
                client
                    .driver()
                    .map_err(Error::from_csi_error)?
                    .node_id()
                    .to_owned(),
            );
        }
        required.staging = capabilities.stages().then(default_staging);
        Ok(required)
    }

    async fn call(&mut self, call: &Call) -> Result<(), Error> {
        let removes_last_unused_mount = in_use::check_safe_to_call(self, call).await?;
        if *call == Call::Delete {
            // The pending deletion may come from a record that was restored from a backup, and the
            // volume may have been mounted since. So check for mounts first.
            reconcile::adopt_unrecorded_mounts(self).await?;
            if self.volume().removal.is_none() {
                return Err(Error::conflict("it is still mounted; unmount it first"));
            }
        }

        self.entry.call_in_flight = Some(call.method());
        self.update_table();
        let result = calls::send(self, call).await;
        self.entry.call_in_flight = None;
        if removes_last_unused_mount && result.is_ok() {
            self.entry.volume.teardown_identity = None;
        }

        match result {
            Ok(reply) => {
                self.entry.volume.on_reply(reply);
                self.entry.error = None;
                if let Call::Publish(owner) | Call::Unpublish(owner) = call {
                    self.entry.faults.remove(owner);
                }
                Ok(())
            }
            Err(calls::FailedCall { failure, error }) => {
                self.entry.volume.on_failure(call, failure);
                Err(error)
            }
        }
    }

    async fn republish(&mut self, owner: &str) -> Result<(), Error> {
        let result = calls::send(self, &Call::Publish(owner.to_owned())).await;
        let result = result.map(drop).map_err(|failed| failed.error);
        self.entry.error = result.clone().err();
        self.update_table();
        result
    }

    async fn save(&mut self) -> Result<(), Error> {
        VolumeGuard::save(self).await
    }

    async fn reserve_and_save(&mut self) -> Result<(), Error> {
        VolumeGuard::reserve_and_save(self).await
    }

    async fn inspect(&self, path: &Path) -> Result<Content, Error> {
        fs_ops::inspect(path).await
    }

    async fn check_path(&self, path: &Path) -> Result<Health, Error> {
        MountChecker::default().check_path(path).await
    }

    async fn check_mount(&self, mount: &Mount) -> Result<Health, Error> {
        // A node-only mount is republished even if it does not respond, so a long wait is useless.
        if self.volume().is_node_only() {
            return MountChecker::default().check(mount).await;
        }
        MountChecker::with_deadline(MOUNT_CHECK_DEADLINE)
            .check(mount)
            .await
    }

    async fn is_foreign(&self, mount: &Mount) -> bool {
        MountChecker::default().is_foreign(mount).await
    }

    async fn find_lost_mounts(&self) -> Result<Vec<String>, Error> {
        let (checker, mut lost) = (MountChecker::default(), Vec::new());
        for (owner, mount) in &self.volume().mounts {
            if mount.phase == Phase::Published
                && mount.kind == MountKind::MountPoint
                && !checker.check(mount).await?.is_alive()
            {
                lost.push(owner.clone());
            }
        }
        Ok(lost)
    }

    fn update_status(&mut self, error: Option<&Error>) {
        if let Some(error) = error {
            self.entry.error = Some(error.clone());
        }
        self.update_table();
    }

    fn report_deferred_save(&mut self, error: Error) {
        let name = self.volume().name.as_str();
        if may_log(name) {
            tracing::warn!(
                volume = name,
                "{error}; continuing the teardown without saving the record"
            );
        }
        self.entry.error = Some(error);
    }
}
