//! Readiness notifications for systemd. Nothing is sent unless `NOTIFY_SOCKET` is set.

use sd_notify::NotifyState;

use super::agent::Agent;

pub(super) async fn notify_when_ready(agent: Agent) {
    if agent.node.ready().await.is_ok() {
        notify(NotifyState::Ready);
    }
}

pub(super) fn notify_stopping() {
    notify(NotifyState::Stopping);
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach systemd at NOTIFY_SOCKET: {error}");
    }
}
