//! Lets a command clean up before a signal ends it.

use tokio::signal::unix::{SignalKind, signal};

/// Takes over the signals that would end this program and leave what it has started running, such
/// as that of a terminal which closes. The future completes at the first of them.
pub(crate) fn listen() -> std::io::Result<impl Future<Output = ()>> {
    let termination = nodeplug_wire::signals::termination()?;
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
