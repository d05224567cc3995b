//! A device plugin's `Register` call that is waiting for the host to accept or refuse the plugin.

use tokio::sync::oneshot;

use crate::discovery::FileStamp;
use crate::model::{Info, RegistrationStatus};

/// A pending `Register` call. It carries the same information as a `GetInfo` reply, and the plugin
/// is waiting for its registration status.
#[derive(Debug)]
pub(in crate::host) struct Announcement {
    info: Info,
    /// The identity and change time of the endpoint's socket file when the call was made.
    stamp: FileStamp,
    /// `None` once the call has received its reply.
    reply_sender: Option<oneshot::Sender<RegistrationStatus>>,
}

impl Announcement {
    pub(super) fn new(
        info: Info,
        stamp: FileStamp,
        reply_sender: oneshot::Sender<RegistrationStatus>,
    ) -> Self {
        Self {
            info,
            stamp,
            reply_sender: Some(reply_sender),
        }
    }

    /// Returns the information that the plugin sent. The host treats the plugin's endpoint as its
    /// registration socket too.
    pub(in crate::host) fn info(&self) -> &Info {
        &self.info
    }

    pub(in crate::host) fn stamp(&self) -> FileStamp {
        self.stamp
    }

    /// Replies to the `Register` call. Only the first status is sent, because the protocol has no
    /// way to deliver another.
    pub(in crate::host) fn reply(&mut self, status: RegistrationStatus) {
        if let Some(reply_sender) = self.reply_sender.take() {
            // This fails if the plugin has disconnected or its call has timed out.
            let _ = reply_sender.send(status);
        }
    }
}
