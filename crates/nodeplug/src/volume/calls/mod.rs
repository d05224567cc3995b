//! Sends the CSI call that the state machine has chosen, and converts the result into a `Reply` or
//! a `Failure` for the state machine.

mod controller;
mod node;
mod published;

use super::error::Error;
use super::locking::VolumeGuard;
use super::machine::{Call, Failure, Reply, Volume};
use super::node_request::NodeMountRequest;
use super::secrets_file;
use super::shared::Shared;
use crate::csi::{self, Secrets};

pub(super) struct Failed {
    pub(super) failure: Failure,
    pub(super) error: Error,
}

/// Converts an error of the host itself, which occurred before the call was sent.
impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        let failure = Failure::NotSent;
        Self { failure, error }
    }
}

impl From<csi::Error> for Failed {
    fn from(error: csi::Error) -> Self {
        let failure = match error.kind() {
            csi::ErrorKind::Final if error.is_rejection() => Failure::Rejected,
            csi::ErrorKind::Final => Failure::Final,
            csi::ErrorKind::Uncertain => Failure::Uncertain,
            csi::ErrorKind::Absent => Failure::NotSent,
        };
        let error = Error::call(error);
        Self { failure, error }
    }
}

/// The context that every call for one volume needs.
struct Calls<'a> {
    shared: &'a Shared,
    driver: csi::Client,
    volume: &'a Volume,
    node_request: Option<&'a NodeMountRequest>,
    is_forced: bool,
    /// Whether this request has already verified that the mount to unpublish is the driver's.
    is_checked: bool,
}

pub(super) async fn send(guard: &VolumeGuard, call: &Call) -> Result<Reply, Failed> {
    let (shared, volume) = (guard.shared(), guard.volume());
    let calls = Calls {
        shared,
        driver: shared.client(&volume.driver).await,
        volume,
        node_request: guard.node_request.as_ref(),
        is_forced: guard.is_forced,
        is_checked: guard.has_identified_target,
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
pub(super) fn target_of(volume: &Volume, owner: Option<&str>) -> csi::Target {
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

impl Calls<'_> {
    async fn secrets(&self) -> Result<Secrets, Error> {
        match &self.volume.secrets_file {
            Some(file) => secrets_file::read(file).await,
            None => Ok(Secrets::none()),
        }
    }

    /// Registers the volume's secrets for redaction before a call that takes no secrets. The error
    /// of such a call may still quote them, and a host that has restarted since the mount has not
    /// read them yet.
    async fn hide_secrets_from_errors(&self) {
        if let Ok(secrets) = self.secrets().await {
            self.driver.hide_from_errors(&secrets);
        }
    }

    fn new_size(&self) -> u64 {
        self.volume.expansion.map_or(0, |expansion| expansion.size)
    }
}

/// Treats NOT_FOUND as success, because a driver that does not know a volume has nothing to delete
/// or unmount. This does not apply to a detach.
fn ignore_not_found(result: Result<(), csi::Error>) -> Result<(), csi::Error> {
    match result {
        Err(error) if error.is_not_found() => Ok(()),
        result => result,
    }
}
