//! Runs a plugin as a task, and waits for what it does under a deadline.

use std::fs;
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nodeplug_sdk::{Error, Status, StatusStream};
use nodeplug_testkit::eventually_async;
use nodeplug_wire::client::Client;
use nodeplug_wire::is_listening;
use tempfile::NamedTempFile;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::subscriber::DefaultGuard;

/// Generous, since tests share slow machines.
const DEADLINE: Duration = Duration::from_secs(60);

/// Awaits `future`, and fails the test if `what` does not happen in time.
pub(crate) async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    match tokio::time::timeout(DEADLINE, future).await {
        Ok(output) => output,
        Err(_) => panic!("gave up waiting until {what}"),
    }
}

/// Reads statuses up to `wanted`.
pub(crate) async fn expect_status(statuses: &mut StatusStream, wanted: Status) {
    in_time(&format!("the status is {wanted:?}"), async {
        while statuses.next().await.unwrap() != wanted {}
    })
    .await;
}

/// Connects once something listens at `path`.
pub(crate) async fn connect(path: &Path) -> Client {
    eventually_async("the socket listens", || is_listening(path)).await;
    let client = Client::connect(path).await.unwrap();
    client.with_deadline(DEADLINE)
}

/// One of the SDK's futures, running in a task.
pub(crate) struct Running {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

impl Running {
    /// Spawns the future that `run` makes of a shutdown signal.
    pub(crate) fn start<F>(run: impl FnOnce(BoxFuture<'static, ()>) -> F) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let (shutdown, signal) = oneshot::channel();
        let task = tokio::spawn(run(signal.map(|_| ()).boxed()));
        Self { shutdown, task }
    }

    pub(crate) async fn shut_down(self) {
        self.shutdown.send(()).unwrap();
        let result = in_time("the plugin stops", self.task).await;
        result.unwrap().unwrap();
    }

    /// Drops the future without its shutdown.
    pub(crate) async fn crash(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }

    /// Waits for the error with which the plugin stops by itself.
    pub(crate) async fn error(self) -> Error {
        let result = in_time("the plugin fails", self.task).await;
        result.unwrap().unwrap_err()
    }
}

/// What the SDK logs on this thread, which runs all of a test's tasks.
pub(crate) struct Log {
    file: NamedTempFile,
    _subscriber: DefaultGuard,
}

impl Log {
    pub(crate) fn capture() -> Self {
        let file = NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt()
            .with_writer(file.reopen().unwrap())
            .finish();
        Self {
            file,
            _subscriber: tracing::subscriber::set_default(subscriber),
        }
    }

    pub(crate) async fn expect(&self, text: &str) {
        let is_logged = || fs::read_to_string(&self.file).unwrap().contains(text);
        eventually_async(&format!("{text:?} is logged"), is_logged).await;
    }
}
