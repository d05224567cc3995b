//! Where the object of a finding is stuck.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use crate::doctor::facts::Stage;
use crate::doctor::facts::objects::seconds_between;

/// The first stage that a pod, a claim or a volume has not completed.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stall {
    /// The stage, such as `attach`.
    pub stage: &'static str,
    /// How long the object has been in this stage, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck_seconds: Option<i64>,
    /// The component that has to act next, such as `the kubelet`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<&'static str>,
}

impl Stall {
    pub(crate) fn new(stage: Stage, since: Option<Timestamp>, now: Timestamp) -> Self {
        Self {
            stage: stage.name(),
            stuck_seconds: since.map(|since| seconds_between(since, now).max(0)),
            waits_for: stage.component(),
        }
    }

    /// Replaces the component that normally completes the stage.
    pub(crate) fn waiting_for(mut self, component: &'static str) -> Self {
        self.waits_for = Some(component);
        self
    }
}

impl std::fmt::Display for Stall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.stage)?;
        if let Some(seconds) = self.stuck_seconds {
            write!(f, ", for {}", format_age(seconds))?;
        }
        match self.waits_for {
            Some(component) => write!(f, ", waiting for {component}"),
            None => Ok(()),
        }
    }
}

/// Formats a number of seconds as kubectl formats an age, but rounded down to one unit.
pub(crate) fn format_age(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
