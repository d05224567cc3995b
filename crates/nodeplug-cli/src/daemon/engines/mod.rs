//! The sockets on which the host serves Podman and Docker as a volume plugin.

mod mounts;
mod options;
mod protocol;
mod request;
mod view;

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use nodeplug_util::text::with_causes;
use nodeplug_util::{FileId, disk};
use nodeplug_wire::{Listener, is_listening};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::agent::Agent;
use super::http;

/// The delay before binding again. It lets a program that is deleting the socket's directory
/// finish, and spaces out failed attempts.
const REBIND_DELAY: Duration = Duration::from_secs(1);

/// The name that is recorded as the owner of the containers' shared mount, and as the creator of
/// each volume that an engine creates.
const OWNER: &str = "container-engines";

pub(super) struct Socket {
    listener: Listener,
    /// Whether systemd has created the socket. Its file then has to outlive the host, so that an
    /// engine's request waits for the next host instead of finding no plugin.
    is_passed: bool,
}

impl Socket {
    pub(super) fn path(&self) -> PathBuf {
        self.listener.file().path().to_owned()
    }
}

/// Takes over the sockets that systemd has passed, and creates those of `paths` that are not among
/// them.
pub(super) async fn open_sockets(
    passed: Vec<UnixListener>,
    paths: &[PathBuf],
) -> anyhow::Result<Vec<Socket>> {
    // Compare files and not paths, because /var/run is a symlink to /run.
    let file_id =
        async |path: &Path| Some(FileId::from_metadata(&disk::metadata(path).await.ok()?));
    let (mut sockets, mut file_ids) = (Vec::new(), Vec::new());
    for socket in passed {
        let listener = Listener::from_std(socket).await.context(
            "cannot use a socket that systemd has passed; run `systemctl restart nodeplug.socket`",
        )?;
        file_ids.extend(file_id(listener.file().path()).await);
        sockets.push(Socket {
            listener,
            is_passed: true,
        });
    }
    for path in paths {
        if file_id(path).await.is_none_or(|id| !file_ids.contains(&id)) {
            let listener = bind(path).await?;
            file_ids.extend(file_id(path).await);
            sockets.push(Socket {
                listener,
                is_passed: false,
            });
        }
    }
    Ok(sockets)
}

/// Creates the socket and its directory. Only the host's user can open the socket.
async fn bind(socket: &Path) -> anyhow::Result<Listener> {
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

/// Serves until `shutdown`, and then removes the socket unless it is systemd's. A socket that
/// somebody deletes is recreated.
pub(super) async fn serve(socket: Socket, agent: Agent, shutdown: CancellationToken) {
    let Socket {
        mut listener,
        mut is_passed,
    } = socket;
    loop {
        let file = listener.file();
        tokio::select! {
            _ = http::serve(listener, protocol::api(agent.clone())) => {}
            () = file.displaced() => {}
            () = shutdown.cancelled() => {
                if !is_passed && let Err(error) = file.remove().await {
                    tracing::warn!("cannot remove the volume plugin socket: {error}");
                }
                return;
            }
        }

        match shutdown
            .run_until_cancelled(rebind_with_retries(file.path()))
            .await
        {
            Some(new) => (listener, is_passed) = (new, false),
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
