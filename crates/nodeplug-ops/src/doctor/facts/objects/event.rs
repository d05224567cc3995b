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

    /// Whether the kubelet has started to create the pod's sandbox or to pull its images since this
    /// event. The kubelet does so only once the volumes and resource claims are ready, so the event
    /// is then obsolete.
    pub(crate) fn is_superseded_by_later_startup_step(&self, events: &[Self]) -> bool {
        const LATER_STEPS: [&str; 3] = ["FailedCreatePodSandBox", "Pulling", "Pulled"];
        let later = Self::latest(events, |event| LATER_STEPS.contains(&event.reason.as_str()));
        later.is_some_and(|later| later.time() > self.time())
    }

    /// Returns the latest of the `events` that match `predicate`.
    pub(crate) fn latest(events: &[Self], predicate: impl Fn(&Self) -> bool) -> Option<&Self> {
        events
            .iter()
            .filter(|event| predicate(event))
            .max_by_key(|event| event.time())
    }
}
