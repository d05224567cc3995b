//! An Event.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Metadata, seconds_between};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Event {
    metadata: Metadata,
    pub(crate) involved_object: InvolvedObject,
    pub(crate) reason: String,
    pub(crate) message: String,
    #[serde(rename = "type")]
    kind: String,
    last_timestamp: Option<Timestamp>,
    /// A component that uses the newer events API sets this in place of `last_timestamp`.
    series: Option<Series>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InvolvedObject {
    pub(crate) kind: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    uid: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Series {
    last_observed_time: Option<Timestamp>,
}

impl Event {
    pub(crate) fn is_warning(&self) -> bool {
        self.kind == "Warning"
    }

    /// Returns when the event last occurred.
    pub(crate) fn time(&self) -> Option<Timestamp> {
        let last_in_series = self.series.as_ref().and_then(|it| it.last_observed_time);
        last_in_series.or(self.last_timestamp).or(self.first_time())
    }

    /// Returns when the event first occurred.
    pub(crate) fn first_time(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp
    }

    /// Whether the event occurred so recently that its cause may still exist. A controller's
    /// back-off reaches about 17 minutes, and it sends a repeated event only every 5 minutes.
    pub(crate) fn is_recent(&self, now: Timestamp) -> bool {
        self.time()
            .is_some_and(|time| seconds_between(time, now) < 20 * 60)
    }

    /// Returns the latest of the `events` that has one of these reasons.
    pub(crate) fn latest_of<'e>(events: &'e [Self], reasons: &[&str]) -> Option<&'e Self> {
        Self::latest(events, |event| reasons.contains(&event.reason.as_str()))
    }

    /// Whether the kubelet has started to create the pod's sandbox or to pull its images since this
    /// event. The kubelet does so only once the volumes and resource claims are ready, so the event
    /// is then obsolete.
    pub(crate) fn is_superseded_by_later_startup_step(&self, events: &[Self]) -> bool {
        const LATER_STEPS: [&str; 3] = ["FailedCreatePodSandBox", "Pulling", "Pulled"];
        Self::latest_of(events, &LATER_STEPS).is_some_and(|later| later.time() > self.time())
    }

    /// Returns the latest of the `events` that match `predicate`.
    pub(crate) fn latest(events: &[Self], predicate: impl Fn(&Self) -> bool) -> Option<&Self> {
        events
            .iter()
            .filter(|event| predicate(event))
            .max_by_key(|event| event.time())
    }
}
