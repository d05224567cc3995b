//! A `Register` call on its way through the lifecycle.

use tokio::sync::oneshot;

use crate::discovery::Stamp;
use crate::model::{Info, RegistrationStatus};

/// A plugin that has said what `GetInfo` would say, and waits for its status.
#[derive(Debug)]
pub(in crate::host) struct Announcement {
    info: Info,
    /// Its endpoint's file at the time of the call.
    stamp: Stamp,
    /// `None` once the call has been answered.
    caller: Option<oneshot::Sender<RegistrationStatus>>,
}

impl Announcement {
    pub(super) fn new(
        info: Info,
        stamp: Stamp,
        caller: oneshot::Sender<RegistrationStatus>,
    ) -> Self {
        Self {
            info,
            stamp,
            caller: Some(caller),
        }
    }

    /// What the plugin has said. Its endpoint stands in for its registration socket.
    pub(in crate::host) fn info(&self) -> &Info {
        &self.info
    }

    pub(in crate::host) fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Ends the plugin's call. It has no way to hear a later status.
    pub(in crate::host) fn answer(&mut self, status: RegistrationStatus) {
        if let Some(caller) = self.caller.take() {
            // This fails if the plugin has hung up, or its call has timed out.
            let _ = caller.send(status);
        }
    }
}
