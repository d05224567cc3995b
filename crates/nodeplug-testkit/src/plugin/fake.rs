//! A scripted plugin while it serves.

use std::io;
use std::path::{Path, PathBuf};

use futures_util::stream;
use nodeplug_wire::{Listener, SocketFile};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use super::script::Script;
use super::services;

/// A plugin that serves a [`Script`], which can be read and changed meanwhile.
///
/// Dropping it is like a crash: its connections close, and the socket's file stays.
///
/// ```no_run
/// use nodeplug_testkit::Script;
///
/// # async fn example(registry: &std::path::Path) {
/// let fake = Script::csi("a").hanging("GetInfo").serve(registry.join("a.sock"));
/// fake.until(|script| script.calls.contains(&"GetInfo")).await;
///
/// fake.edit(|script| script.hanging.clear());
/// fake.until(|script| !script.notices.is_empty()).await;
/// assert_eq!(fake.verdicts(), [true]);
/// # }
/// ```
pub struct Fake {
    file: SocketFile,
    script: watch::Sender<Script>,
    _server: AbortOnDropHandle<()>,
}

impl Script {
    /// Serves every protocol on one socket, which listens by the time that this returns.
    ///
    /// It must be called inside a Tokio runtime.
    pub fn serve(self, path: impl AsRef<Path>) -> Fake {
        let stock_tonic = self.stock_tonic;
        let script = watch::Sender::new(self);
        let routes = services::routes(script.clone());

        let listener = Listener::bind(path).unwrap();
        let file = listener.file();
        let server = tokio::spawn(async move {
            if stock_tonic {
                serve_as_stock_tonic(listener, routes).await;
            } else {
                listener.serve(routes).await;
            }
        });
        Fake {
            file,
            script,
            _server: AbortOnDropHandle::new(server),
        }
    }
}

/// Serves without the listener's `:authority` adapter.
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

impl Fake {
    /// The path of its socket.
    pub fn path(&self) -> PathBuf {
        self.file.path().to_owned()
    }

    /// Changes the script. Calls that hang and streams that are open see the change too.
    pub fn edit(&self, change: impl FnOnce(&mut Script)) {
        self.script.send_modify(change);
    }

    /// A copy of the script, with the record of the calls so far.
    pub fn script(&self) -> Script {
        self.script.borrow().clone()
    }

    /// For each `NotifyRegistrationStatus` so far, whether it told of success.
    pub fn verdicts(&self) -> Vec<bool> {
        let script = self.script.borrow();
        script
            .notices
            .iter()
            .map(|notice| notice.plugin_registered)
            .collect()
    }

    /// How often a method has been called.
    pub fn calls(&self, method: &str) -> usize {
        let script = self.script.borrow();
        script.calls.iter().filter(|&&call| call == method).count()
    }

    /// Returns as soon as the script meets a condition.
    ///
    /// It has no deadline of its own. Dropping the future has no effect.
    pub async fn until(&self, condition: impl FnMut(&Script) -> bool) {
        self.script.subscribe().wait_for(condition).await.unwrap();
    }

    /// Removes the socket's file, and goes on serving the connections that are open.
    pub fn unlink(&self) {
        self.file.remove().unwrap();
    }

    /// Removes the socket's file and stops, as a plugin does that shuts down cleanly.
    pub fn uninstall(self) {
        self.unlink();
    }
}
