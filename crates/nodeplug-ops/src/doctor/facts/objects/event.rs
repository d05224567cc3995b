//! An Event.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Metadata;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Event {
    metadata: Metadata,
    pub(crate) reason: String,
    pub(crate) message: String,
    #[serde(rename = "type")]
    kind: String,
    last_timestamp: Option<Timestamp>,
}

impl Event {
    pub(crate) fn is_warning(&self) -> bool {
        self.kind == "Warning"
    }

    /// Returns when the event last occurred.
    pub(crate) fn time(&self) -> Option<Timestamp> {
        self.last_timestamp.or(self.metadata.creation_timestamp)
    }

    /// Whether the kubelet has moved on to the pod's sandbox or images since this event. It does so
    /// only once the volumes and resource claims are ready, so the event is then obsolete.
    pub(crate) fn is_before_sandbox(&self, events: &[Self]) -> bool {
        const LATER_STEPS: [&str; 3] = ["FailedCreatePodSandBox", "Pulling", "Pulled"];
        let later = Self::latest(events, |event| LATER_STEPS.contains(&event.reason.as_str()));
        later.is_some_and(|later| later.time() > self.time())
    }

    /// Returns the latest of the `events` that match `wanted`.
    pub(crate) fn latest(events: &[Self], wanted: impl Fn(&Self) -> bool) -> Option<&Self> {
        events
            .iter()
            .filter(|event| wanted(event))
            .max_by_key(|event| event.time())
    }
}
