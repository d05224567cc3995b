//! How publishing goes, for the program and for its log.

use tokio::sync::watch;

use super::plan::Status;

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
pub struct Health(watch::Sender<Status>);

impl Health {
    pub(super) fn new() -> Self {
        Self(watch::Sender::default())
    }

    /// Whether the CSINode has been brought up to date at least once.
    pub fn is_ready(&self) -> bool {
        self.0.borrow().ready
    }

    /// Waits until [`is_ready`](Self::is_ready). Dropping the future has no effect.
    pub async fn ready(&self) {
        // This fails only when every sender is gone, and `self` is one.
        let _ = self.0.subscribe().wait_for(|status| status.ready).await;
    }

    /// What keeps the cluster from being up to date now, as text for a person.
    pub fn warnings(&self) -> Vec<String> {
        let status = self.0.borrow();
        status
            .outage
            .iter()
            .chain(&status.warnings)
            .cloned()
            .collect()
    }

    /// Takes the plan's status, and logs what is new in it.
    pub(super) fn update(&self, new: &Status) {
        if *self.0.borrow() == *new {
            return;
        }
        let old = self.0.send_replace(new.clone());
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
