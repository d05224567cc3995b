//! A running scripted plugin.

use std::path::{Path, PathBuf};
use std::{fs, io};

use futures_util::stream;
use nodeplug_util::FileId;
use nodeplug_wire::Listener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use super::script::Script;
use super::services;

/// A plugin that serves a [`Script`]. The test can read and change the script while it runs.
///
/// Dropping the plugin simulates a crash: its connections close, and the socket file remains.
///
/// ```no_run
/// use nodeplug_testkit::Script;
///
/// # async fn example(registry: &std::path::Path) {
/// let fake = Script::csi("a").hanging("GetInfo").serve(registry.join("a.sock"));
/// fake.wait_until(|script| script.calls.contains(&"GetInfo")).await;
///
/// fake.edit(|script| script.hanging.clear());
/// fake.wait_until(|script| !script.notifications.is_empty()).await;
/// assert_eq!(fake.registration_results(), [true]);
/// # }
/// ```
pub struct FakePlugin {
    path: PathBuf,
    /// The ID of the socket file. `None` if another process removed the file right after the bind.
    file_id: Option<FileId>,
    script: watch::Sender<Script>,
    _server: AbortOnDropHandle<()>,
}

impl Script {
    /// Serves every protocol on one socket. The socket is listening when this returns.
    ///
    /// Call this inside a Tokio runtime.
    pub fn serve(self, path: impl AsRef<Path>) -> FakePlugin {
        let stock_tonic = self.is_stock_tonic;
        let script = watch::Sender::new(self);
        let routes = services::routes(script.clone());

        let path = path.as_ref().to_owned();
        let listener = Listener::bind_blocking(&path).unwrap();
        let file = FileId::at(&path).ok();
        let server = tokio::spawn(async move {
            if stock_tonic {
                serve_as_stock_tonic(listener, routes).await;
            } else {
                listener.serve(routes).await;
            }
        });
        FakePlugin {
            path,
            file_id: file,
            script,
            _server: AbortOnDropHandle::new(server),
        }
    }
}

/// Serves like an unmodified tonic server, which rejects the `:authority` header that Go clients
/// send. `Listener::serve` has an adapter for that header, and this function bypasses it.
async fn serve_as_stock_tonic(listener: Listener, routes: Routes) {
    let connections = stream::unfold(listener, async |listener| {
        let connection = listener.accept_raw().await;
        Some((io::Result::Ok(connection), listener))
    });
    tonic::transport::Server::builder()
        .serve_with_incoming(routes, connections)
        .await
        .unwrap();
}

impl FakePlugin {
    /// Returns the path of the plugin's socket.
    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    /// Changes the script. Calls that hang and streams that are open see the change too.
    pub fn edit(&self, change: impl FnOnce(&mut Script)) {
        self.script.send_modify(change);
    }

    /// Returns a copy of the script, including the calls recorded so far.
    pub fn script(&self) -> Script {
        self.script.borrow().clone()
    }

    /// Returns the `plugin_registered` flag of each `NotifyRegistrationStatus` received so far.
    pub fn registration_results(&self) -> Vec<bool> {
        let script = self.script.borrow();
        script
            .notifications
            .iter()
            .map(|notice| notice.plugin_registered)
            .collect()
    }

    /// Returns how many times a method has been called.
    pub fn call_count(&self, method: &str) -> usize {
        let script = self.script.borrow();
        script.calls.iter().filter(|&&call| call == method).count()
    }

    /// Waits until the script meets a condition.
    ///
    /// There is no timeout. Dropping the future has no effect.
    pub async fn wait_until(&self, condition: impl FnMut(&Script) -> bool) {
        self.script.subscribe().wait_for(condition).await.unwrap();
    }

    /// Removes the socket file unless it has been replaced, but keeps serving the open connections.
    pub fn unlink(&self) {
        if FileId::at(&self.path).is_ok_and(|current| Some(current) == self.file_id) {
            fs::remove_file(&self.path).unwrap();
        }
    }

    /// Removes the socket file and stops serving, like a plugin that shuts down cleanly.
    pub fn shut_down(self) {
        self.unlink();
    }
}
