//! The channel that carries inputs to the task that owns the plan (the publisher's state machine).

use tokio::sync::{mpsc, oneshot};

use crate::publish::plan::{Answer, DeviceCounts, DriverEntry, ObjectKind};

/// The task drains the channel even while a request is in flight, so senders seldom wait.
const CHANNEL_CAPACITY: usize = 256;

/// An input for the plan. The plan has a `handle_` method for each variant.
#[derive(Debug)]
pub(in crate::publish) enum Input {
    Proposal {
        name: String,
        entry: DriverEntry,
        answer: oneshot::Sender<Answer>,
    },
    Withdrawal {
        name: String,
    },
    VolumeLimit {
        name: String,
        limit: Option<i32>,
    },
    DeviceCounts(DeviceCounts),
    WatchEvent {
        object: ObjectKind,
        version: Option<String>,
    },
}

/// The sending half of the channel.
#[derive(Debug, Clone)]
pub(in crate::publish) struct InputSender(mpsc::Sender<Input>);

impl InputSender {
    pub(in crate::publish) fn new() -> (Self, mpsc::Receiver<Input>) {
        let (sender, receiver) = mpsc::channel(CHANNEL_CAPACITY);
        (Self(sender), receiver)
    }

    /// Sends an input, or drops it if the publisher has stopped.
    pub(in crate::publish) async fn send(&self, input: Input) {
        let _ = self.0.send(input).await;
    }
}
