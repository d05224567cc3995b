//! Keeps `kubelet.sock` bound. Each time it binds the socket, it makes the device plugins in the
//! directory register again.

use std::convert::Infallible;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use nodeplug_util::disk;
use nodeplug_util::text::with_causes;
use nodeplug_wire::client::limits::MAX_MESSAGE_BYTES;
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::device::registration_server::RegistrationServer;
use nodeplug_wire::{Listener, SocketFile, is_listening};

use super::service::Service;

/// How long to wait before binding the socket again. The process that removed it may be about to
/// bind its own, or may still be clearing the directory.
const REBIND_DELAY: Duration = Duration::from_secs(1);

/// Serves the socket, and binds it again whenever it is removed.
pub(super) async fn serve(dir: PathBuf, service: Service) -> Infallible {
    let server = RegistrationServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // Log only the first of several consecutive failures.
    let mut has_warned = false;
    loop {
        let owned_dir = dir.clone();
        let bind_result = match disk::run(&dir, move || clear_and_bind(&owned_dir)).await {
            Ok(result) => result,
            Err(error) => Err(format!("{}: {error}", dir.display())),
        };
        match bind_result {
            Ok(listener) => {
                has_warned = false;
                let file = RemoveOnDrop(listener.file());
                tokio::select! {
                    never = listener.serve_with_eviction(server.clone()) => return never,
                    () = file.0.displaced() => {}
                }
            }
            Err(reason) => {
                if !has_warned {
                    tracing::warn!("device plugins cannot register: {reason}");
                }
                has_warned = true;
            }
        }
        tokio::time::sleep(REBIND_DELAY).await;
    }
}

/// Deletes the directory's sockets and binds `kubelet.sock`. The error is a message for the log.
#[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
fn clear_and_bind(dir: &Path) -> Result<Listener, String> {
    let socket = dir.join(KUBELET_SOCKET);
    if is_listening(&socket) {
        return Err(format!(
            "another process is listening on {}",
            socket.display()
        ));
    }
    if let Err(error) = clear_sockets(dir) {
        return Err(format!("{}: {error}", dir.display()));
    }
    Listener::bind_blocking(socket).map_err(|error| with_causes(&error))
}

/// Removes every socket in the directory, as the kubelet does at startup. A device plugin registers
/// again when it sees that its socket was removed.
#[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
fn clear_sockets(dir: &Path) -> io::Result<()> {
    disk::create_dir_all(dir)?;
    for entry in fs::read_dir(dir)?.flatten() {
        let is_socket = entry.file_type().is_ok_and(|kind| kind.is_socket());
        if !is_socket {
            continue;
        }
        if let Err(error) = fs::remove_file(entry.path()) {
            tracing::warn!(
                path = ?entry.path(),
                "cannot remove an old socket, so its plugin may not register again: {error}"
            );
        }
    }
    Ok(())
}

/// Removes `kubelet.sock` when the host stops, unless another socket has replaced it.
struct RemoveOnDrop(SocketFile);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        // If this fails, the next host removes the file at startup.
        self.0.remove_best_effort();
    }
}
