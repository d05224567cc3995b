//! Identifies who has sent a request, and logs one line with the request's outcome.

use std::fmt::{self, Display};

use nodeplug_util::procfs::Process;
use nodeplug_util::text::printable;
use tokio::net::UnixStream;

/// The process at the other end of a connection, as the kernel reports it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Caller {
    /// `None` if the process is outside the host's PID namespace.
    pid: Option<u32>,
    uid: Option<u32>,
}

impl Caller {
    pub(super) fn of(stream: &UnixStream) -> Self {
        let peer = stream.peer_cred().ok();
        Self {
            pid: peer
                .and_then(|peer| peer.pid()?.try_into().ok())
                .filter(|pid| *pid != 0),
            uid: peer.map(|peer| peer.uid()),
        }
    }

    /// Runs a request that changes something, and logs its outcome. `request` is a phrase such as
    /// "mount data", and `describe` returns the line for a success.
    pub(super) async fn log<T, E: Display>(
        self,
        request: String,
        work: impl Future<Output = Result<T, E>>,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<T, E> {
        // Look up the program now, because it may have exited by the end.
        let mut pending = PendingRequest {
            by: self.to_string(),
            request: Some(request),
        };
        let result = work.await;
        pending.request = None;
        match &result {
            Ok(value) => tracing::info!(by = pending.by, "{}", printable(&describe(value))),
            Err(error) => tracing::warn!(by = pending.by, "{}", printable(&error.to_string())),
        }
        result
    }
}

impl Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.pid.and_then(|pid| Process::with_pid(pid).name());
        f.write_str(&printable(name.as_deref().unwrap_or("an unknown program")))?;
        for (label, id) in [("pid", self.pid), ("uid", self.uid)] {
            if let Some(id) = id {
                write!(f, ", {label} {id}")?;
            }
        }
        Ok(())
    }
}

/// Logs a request whose future is dropped, since its work may still take effect.
struct PendingRequest {
    by: String,
    request: Option<String>,
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        if let Some(request) = &self.request {
            tracing::warn!(
                by = self.by,
                "the caller stopped waiting for its request to {}; a call that has started continues",
                printable(request)
            );
        }
    }
}
