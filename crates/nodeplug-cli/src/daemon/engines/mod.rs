//! The socket on which the host serves Podman and Docker as a volume plugin.

mod options;
mod protocol;
mod request;

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use nodeplug_util::disk;
use nodeplug_util::text::with_causes;
use nodeplug_wire::{Listener, is_listening};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::agent::Agent;
use super::http;

/// The delay before binding again. It lets a program that is deleting the socket's directory
/// finish, and spaces out failed attempts.
const REBIND_DELAY: Duration = Duration::from_secs(1);

/// Creates the socket and its directory. Only the host's user can open the socket.
pub(super) async fn bind(socket: &Path) -> anyhow::Result<Listener> {
    if let Some(dir) = socket.parent() {
        crate::root::create_dir(dir).await?;
    }
    let owned_socket = socket.to_owned();
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    let is_in_use = disk::run(socket, move || is_listening(&owned_socket)).await?;
    ensure!(
        !is_in_use,
        "another process serves {}; stop it, or pass a different socket to --serve-volumes",
        socket.display()
    );
    Ok(Listener::bind(socket).await?)
}

/// Serves until `shutdown`, and then removes the socket. A socket that somebody deletes is
/// recreated.
pub(super) async fn serve(mut listener: Listener, agent: Agent, shutdown: CancellationToken) {
    loop {
        let file = listener.file();
        tokio::select! {
            _ = http::serve(listener, protocol::api(agent.clone())) => {}
            () = file.displaced() => {}
            () = shutdown.cancelled() => {
                if let Err(error) = file.remove().await {
                    tracing::warn!("cannot remove the volume plugin socket: {error}");
                }
                return;
            }
        }

        match shutdown
            .run_until_cancelled(rebind_with_retries(file.path()))
            .await
        {
            Some(new) => listener = new,
            None => return,
        }
    }
}

async fn rebind_with_retries(socket: &Path) -> Listener {
    let mut has_warned = false;
    loop {
        sleep(REBIND_DELAY).await;
        match bind(socket).await {
            Ok(listener) => return listener,
            Err(_) if has_warned => {}
            Err(error) => {
                let reason = with_causes(error.as_ref());
                tracing::warn!("cannot recreate the volume plugin socket; retrying: {reason}");
                has_warned = true;
            }
        }
    }
}
