//! Reports the device counts to the plan (the publisher's state machine).

use std::convert::Infallible;

use nodeplug::device::Manager;

use super::input::{Input, InputSender};
use crate::publish::plan::{DeviceCount, DeviceCounts};

/// Sends the counts of all resources to the plan after each change.
pub(super) async fn report_counts(manager: Option<Manager>, inputs: &InputSender) -> Infallible {
    let Some(manager) = manager else {
        return std::future::pending().await;
    };
    let mut watch = manager.watch();
    loop {
        watch.changed().await;
        inputs
            .send(Input::DeviceCounts(current_counts(&manager)))
            .await;
    }
}

fn current_counts(manager: &Manager) -> DeviceCounts {
    let mut counts = DeviceCounts::new();
    for resource in manager.resources().iter() {
        let count = DeviceCount {
            capacity: resource.capacity(),
            allocatable: resource.allocatable(),
        };
        counts.insert(resource.name().to_owned(), count);
    }
    counts
}
