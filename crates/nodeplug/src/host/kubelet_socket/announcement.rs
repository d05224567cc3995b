//! A device plugin's `Register` call that is waiting for the lifecycle's result.

use tokio::sync::oneshot;

use crate::discovery::FileStamp;
use crate::model::{Info, RegistrationStatus};

/// A pending `Register` call. It carries the same information as a `GetInfo` reply, and the plugin
/// is waiting for its registration status.
#[derive(Debug)]
pub(in crate::host) struct Announcement {
    info: Info,
    /// The endpoint's file at the time of the call.
    stamp: FileStamp,
    /// `None` once the call has received its reply.
    caller: Option<oneshot::Sender<RegistrationStatus>>,
}

impl Announcement {
    pub(super) fn new(
        info: Info,
        stamp: FileStamp,
        caller: oneshot::Sender<RegistrationStatus>,
    ) -> Self {
        Self {
            info,
            stamp,
            caller: Some(caller),
        }
    }

    /// Returns the information that the plugin sent. Its endpoint is treated as its registration
    /// socket.
    pub(in crate::host) fn info(&self) -> &Info {
        &self.info
    }

    pub(in crate::host) fn stamp(&self) -> FileStamp {
        self.stamp
    }

    /// Replies to the `Register` call. Only the first status is sent, because the protocol has no
    /// way to deliver another.
    pub(in crate::host) fn answer(&mut self, status: RegistrationStatus) {
        if let Some(caller) = self.caller.take() {
            // This fails if the plugin has disconnected or its call has timed out.
            let _ = caller.send(status);
        }
    }
}
