//! Lets a handler refuse an instance that it has already registered.

use std::sync::Arc;

use tokio::sync::SetOnce;

use crate::model::HandlerError;

/// A signal from a handler to the host about one instance. Clones share the signal.
#[derive(Debug, Clone, Default)]
pub(super) struct Revocation(Arc<SetOnce<String>>);

impl Revocation {
    pub(super) fn revoke(&self, reason: String) {
        // This fails if the instance is already revoked, in which case the first reason is kept.
        let _ = self.0.set(reason);
    }

    /// Waits until the instance is revoked, and returns the refusal.
    pub(super) async fn wait(&self) -> HandlerError {
        let reason = self.0.wait().await;
        HandlerError::refused(reason.clone())
    }
}
