//! How publishing goes, for the program and for its log.

use tokio::sync::watch;

use super::plan::{ApiError, Status};
use crate::api::throttle::Throttle;

/// Tells a program whether the cluster knows of the node's plugins, and what is in the way if not.
/// It comes from [`Publisher::health`](crate::Publisher::health), and clones are cheap.
///
/// ```
/// async fn report(health: nodeplug_kube::Health) {
///     // The kubelet, too, reports its node as ready only once the CSINode is there.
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

    /// Whether the CSINode has been brought up to date at least once.
    pub fn is_ready(&self) -> bool {
        self.status.borrow().ready
    }

    /// Waits until [`is_ready`](Self::is_ready). Dropping the future has no effect.
    pub async fn ready(&self) {
        // This fails only when every sender is gone, and `self` is one.
        let _ = self
            .status
            .subscribe()
            .wait_for(|status| status.ready)
            .await;
    }

    /// What keeps the cluster from being up to date now, as text for a person.
    pub fn warnings(&self) -> Vec<String> {
        let status = self.status.borrow();
        // The plan does not hear of a 429 that only a watch has met.
        let pause = self
            .throttle
            .remaining()
            .map(|pause| ApiError::Throttled(pause).to_string());
        let outage = status.outage.clone().or(pause);
        outage.into_iter().chain(status.warnings.clone()).collect()
    }

    /// Takes the plan's status, and logs what is new in it.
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
