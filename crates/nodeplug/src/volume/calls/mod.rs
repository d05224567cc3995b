//! Sends the CSI call that the state machine has chosen, and converts the result into a `Reply` or
//! a `Failure` for the state machine.

mod controller;
mod node;
mod verify;

use std::collections::BTreeSet;

use super::error::Error;
use super::locking::VolumeGuard;
use super::machine::{Call, Failure, Reply, Volume};
use super::node_request::NodeMountRequest;
use super::secrets::{self, SecretUse};
use super::shared::Shared;
use crate::csi::{self, Secrets};

/// A failed call: its classification for the state machine, and its error for the caller.
pub(super) struct FailedCall {
    pub(super) failure: Failure,
    pub(super) error: Error,
}

/// Converts an error of the host itself, which occurred before the call was sent.
impl From<Error> for FailedCall {
    fn from(error: Error) -> Self {
        let failure = Failure::NotSent;
        Self { failure, error }
    }
}

impl From<csi::Error> for FailedCall {
    fn from(error: csi::Error) -> Self {
        let failure = match error.kind() {
            csi::ErrorKind::Final if error.is_rejection() => Failure::Rejected,
            csi::ErrorKind::Final => Failure::Final,
            csi::ErrorKind::Uncertain => Failure::Uncertain,
            csi::ErrorKind::Absent => Failure::NotSent,
        };
        let error = Error::from_csi_error(error);
        Self { failure, error }
    }
}

/// The context that every call for one volume needs.
struct CallContext<'a> {
    shared: &'a Shared,
    driver: csi::Client,
    volume: &'a Volume,
    node_request: Option<&'a NodeMountRequest>,
    is_forced: bool,
    /// Whether this request has already verified that the mount to unpublish is the driver's.
    has_verified_target: bool,
}

pub(super) async fn send(guard: &VolumeGuard, call: &Call) -> Result<Reply, FailedCall> {
    let (shared, volume) = (guard.shared(), guard.volume());
    let calls = CallContext {
        shared,
        driver: shared.client(&volume.driver).await,
        volume,
        node_request: guard.node_request.as_ref(),
        is_forced: guard.is_forced,
        has_verified_target: guard.has_verified_mount_identity,
    };
    match call {
        Call::Create => calls.create().await,
        Call::Attach(_) => calls.attach().await,
        Call::Stage(_) => calls.stage().await,
        Call::Publish(owner) => calls.publish(owner).await,
        Call::Unpublish(owner) => calls.unpublish(owner).await,
        Call::Unstage => calls.unstage().await,
        Call::Detach => calls.detach().await,
        Call::ExpandController => calls.expand().await,
        Call::ExpandNode(owner) => calls.expand_on_node(owner).await,
        Call::Delete => calls.delete().await,
    }
}

/// Builds the `csi::Target` for an owner's mount. Without an owner, only the attachment and the
/// staging directory are filled in.
pub(super) fn build_target(volume: &Volume, owner: Option<&str>) -> csi::Target {
    let mut target = csi::Target::at("");
    if let Some(step) = &volume.attachment {
        target.attachment = step.attachment.clone();
    }
    if let Some(step) = &volume.staging {
        target.staging = Some(step.path.clone());
    }
    if let Some(mount) = owner.and_then(|owner| volume.mounts.get(owner)) {
        target.path = mount.target.clone();
        target.is_read_only = mount.is_read_only;
    }
    target
}

impl CallContext<'_> {
    async fn read_secrets(&self, used_for: SecretUse) -> Result<Secrets, Error> {
        let file = self.volume.secrets_file.as_deref();
        secrets::read(
            self.shared,
            file,
            self.volume.options.secrets.get(&used_for),
        )
        .await
    }

    /// Registers the volume's secrets for redaction. Call this before a CSI call that takes no
    /// secrets, because the driver's error may still quote secrets from an earlier call. A host
    /// that has restarted since that earlier call does not know those secrets yet.
    async fn hide_secrets_from_errors(&self) {
        let refs = self.volume.options.secrets.values().map(Some);
        let file = self.volume.secrets_file.as_deref();
        let distinct: BTreeSet<_> = refs.filter(|_| file.is_none()).chain([None]).collect();
        for secret in distinct {
            if let Ok(secrets) = secrets::read(self.shared, file, secret).await {
                self.driver.remember_for_redaction(&secrets);
            }
        }
    }

    fn requested_size(&self) -> u64 {
        self.volume.expansion.map_or(0, |expansion| expansion.size)
    }
}

/// Treats NOT_FOUND as success, because a driver that does not know a volume has nothing to delete
/// or unmount. Do not use this for a detach, where NOT_FOUND means that the volume may still be
/// attached.
fn ignore_not_found(result: Result<(), csi::Error>) -> Result<(), csi::Error> {
    match result {
        Err(error) if error.is_not_found() => Ok(()),
        result => result,
    }
}
