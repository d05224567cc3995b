//! Lets a command clean up before it exits on a signal.

use tokio::signal::unix::{SignalKind, signal};

/// Handles the signals that would otherwise kill this program and leave its child processes
/// running, such as SIGHUP from a terminal that closes. The returned future completes when the
/// first signal arrives.
pub(crate) fn listen() -> std::io::Result<impl Future<Output = ()>> {
    let termination = nodeplug_util::signals::termination_token()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut quit = signal(SignalKind::quit())?;

    Ok(async move {
        tokio::select! {
            () = termination.cancelled() => {}
            _ = hangup.recv() => {}
            _ = quit.recv() => {}
        }
    })
}
