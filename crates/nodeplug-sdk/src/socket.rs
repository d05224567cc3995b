//! Keeps a socket at its path: binds again when it is removed, and gives way to a live replacement.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use nodeplug_wire::text::with_causes;
use nodeplug_wire::{Connection, Listener, SocketFile, is_listening};
use tokio::time::sleep;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::{Request, Response};

use crate::Error;

/// A replacement that is not built on this crate removes our socket, binds, and only then listens.
const REPLACEMENT_TIME: Duration = Duration::from_millis(100);
const BIND_RETRY: Duration = Duration::from_secs(1);

/// What to do with the path.
pub(crate) trait Tenant {
    /// Returns to ask for a fresh socket.
    fn serve(&mut self, listener: Listener) -> impl Future<Output = ()> + Send;

    /// Another process has taken the path.
    fn displaced(&mut self) {}
}

pub(crate) fn socket_path(dir: &Path, name: &str) -> Result<PathBuf, Error> {
    let is_valid = !name.is_empty() && !name.starts_with('.') && !name.contains('/');
    if is_valid {
        Ok(dir.join(name))
    } else {
        Err(Error::SocketName(name.into()))
    }
}

/// The first bind takes the path from whoever has it: a process that starts is the replacement.
pub(crate) async fn keep(
    path: &Path,
    mut tenant: impl Tenant,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let mut shutdown = pin!(shutdown);
    let mut listener = Listener::bind(path)?;
    loop {
        let file = listener.file();
        {
            // The listener outlives the file, so that no host sees a dead socket.
            let mut serving = pin!(tenant.serve(listener));
            tokio::select! {
                () = &mut shutdown => return file.remove().map_err(|error| Error::Remove(path.into(), error)),
                () = file.displaced() => {}
                () = &mut serving => {}
            }
        }
        listener = tokio::select! {
            () = &mut shutdown => return file.remove().map_err(|error| Error::Remove(path.into(), error)),
            listener = bind_again(&file, &mut tenant) => listener?,
        };
    }
}

async fn bind_again(old: &SocketFile, tenant: &mut impl Tenant) -> Result<Listener, Error> {
    let mut warned = false;
    loop {
        if !old.is_in_place() {
            wait_until_vacant(old.path(), tenant).await;
        }
        match Listener::bind(old.path()) {
            Err(error) if error.io_error().kind() != ErrorKind::AlreadyExists => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!("{}; trying again", with_causes(&error));
                }
                sleep(BIND_RETRY).await;
            }
            result => return Ok(result?),
        }
    }
}

async fn wait_until_vacant(path: &Path, tenant: &mut impl Tenant) {
    let mut delay = REPLACEMENT_TIME;
    loop {
        sleep(delay).await;
        if !is_listening(path) {
            return;
        }
        tenant.displaced();
        // If the socket is merely deleted, its last owner is to be the one that binds again.
        delay = 5 * REPLACEMENT_TIME;
        // A replacement that is killed leaves its file, and only the end of a connection tells.
        if let (Ok(file), Ok(connection)) = (SocketFile::at(path), Connection::dial(path).await) {
            tokio::select! {
                () = file.displaced() => {}
                () = connection.closed() => {}
            }
        }
    }
}

/// Serves a tonic service, or several as `Routes`, at `path` until `shutdown` completes, and then removes the socket.
///
/// Go clients can call it. It is bound again if it is removed, or after a replacement has come and gone. Dropping the
/// future leaves the file behind, as a crash does.
pub async fn serve<S>(
    path: impl AsRef<Path>,
    service: S,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
{
    struct Plain<S>(S);

    impl<S> Tenant for Plain<S>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
            + Clone
            + Send
            + 'static,
        S::Future: Send,
    {
        async fn serve(&mut self, listener: Listener) {
            listener.serve(self.0.clone()).await;
        }
    }

    keep(path.as_ref(), Plain(service), shutdown).await
}

/// Delays after a refusal: 1 s, doubling up to 30 s.
#[derive(Debug, Default)]
pub(crate) struct Refusals(u32);

impl Refusals {
    pub(crate) fn next_delay(&mut self) -> Duration {
        self.0 = (self.0 + 1).min(6);
        Duration::from_secs(1 << (self.0 - 1)).min(Duration::from_secs(30))
    }
}
