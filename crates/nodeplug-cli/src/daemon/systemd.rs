//! The sockets that systemd passes, and the readiness notifications for it. Without systemd's
//! environment variables, no socket is taken and nothing is sent.

use std::os::unix::net::UnixListener;

use anyhow::Context;
use listenfd::ListenFd;
use sd_notify::NotifyState;

use super::agent::Agent;

/// Takes the sockets of a socket unit, and keeps child processes from inheriting them.
pub(crate) fn take_passed_sockets() -> anyhow::Result<Vec<UnixListener>> {
    let mut passed = ListenFd::from_env();
    let sockets =
        (0..passed.len()).filter_map(|index| passed.take_unix_listener(index).transpose());
    sockets.collect::<Result<_, _>>().context(
        "cannot use a socket that systemd has passed; give the socket unit only ListenStream= lines \
         with absolute paths",
    )
}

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
