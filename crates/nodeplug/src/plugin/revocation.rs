//! How a handler refuses an instance after it has registered it.

use std::sync::Arc;

use tokio::sync::SetOnce;

use crate::model::HandlerError;

/// A signal from a handler to the host, about one instance. Clones share it.
#[derive(Debug, Clone, Default)]
pub(super) struct Revocation(Arc<SetOnce<String>>);

impl Revocation {
    pub(super) fn revoke(&self, reason: String) {
        // This fails if the instance is revoked already, and the first reason is then kept.
        let _ = self.0.set(reason);
    }

    /// Waits until the instance is revoked, and returns the refusal.
    pub(super) async fn wait(&self) -> HandlerError {
        let reason = self.0.wait().await;
        HandlerError::refused(reason.clone())
    }
}
