//! The publisher's status, for the embedding program and for the log.

use tokio::sync::watch;

use super::plan::{ApiError, Status};
use crate::api::Throttle;

/// Reports whether the node's plugins are published in the cluster, and if not, why. Get it from
/// [`Publisher::health`](crate::Publisher::health). Clones are cheap.
///
/// ```
/// async fn report(health: nodeplug_kube::Health) {
///     // The kubelet, too, reports its node as ready only once the CSINode exists.
///     health.ready().await;
///     for warning in health.warnings() {
///         eprintln!("{warning}");
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Health {
    status: watch::Sender<Status>,
    throttle: Throttle,
}

impl Health {
    pub(super) fn new(throttle: Throttle) -> Self {
        Self {
            status: watch::Sender::default(),
            throttle,
        }
    }

    /// Returns whether the CSINode has been brought up to date at least once.
    pub fn is_ready(&self) -> bool {
        self.status.borrow().ready
    }

    /// Waits until [`is_ready`](Self::is_ready) is true. Dropping the future has no effect.
    pub async fn ready(&self) {
        // This fails only when every sender has been dropped, and `self` holds one.
        let _ = self
            .status
            .subscribe()
            .wait_for(|status| status.ready)
            .await;
    }

    /// Returns human-readable reasons why the cluster is currently not up to date.
    pub fn warnings(&self) -> Vec<String> {
        let status = self.status.borrow();
        // The plan (the publisher's state machine) sees only the 429 responses to its own requests.
        // Check the throttle too, in case a watch has received a 429.
        let throttle_warning = self
            .throttle
            .remaining()
            .map(|pause| ApiError::throttled(pause).to_string());
        let outage = status.outage.clone().or(throttle_warning);
        outage.into_iter().chain(status.warnings.clone()).collect()
    }

    /// Stores the plan's status, and logs new warnings and the start and end of an outage.
    pub(super) fn update(&self, new: &Status) {
        if *self.status.borrow() == *new {
            return;
        }
        let old = self.status.send_replace(new.clone());
        for warning in &new.warnings {
            if !old.warnings.contains(warning) {
                tracing::warn!("{warning}");
            }
        }
        match (&old.outage, &new.outage) {
            (None, Some(outage)) => tracing::warn!("cannot publish: {outage}"),
            (Some(_), None) => tracing::info!("the cluster is up to date again"),
            _ => {}
        }
    }
}
