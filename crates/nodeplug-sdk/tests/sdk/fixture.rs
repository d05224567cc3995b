//! Helpers that run a plugin as a task, and wait under a deadline for it to do what a test expects.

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

/// The deadline is generous, because tests share slow machines.
const DEADLINE: Duration = Duration::from_secs(60);

/// Awaits `future`, and fails the test if `what` does not happen in time.
pub(crate) async fn expect_in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    match tokio::time::timeout(DEADLINE, future).await {
        Ok(output) => output,
        Err(_) => panic!("gave up waiting until {what}"),
    }
}

/// Reads statuses until `wanted` arrives.
pub(crate) async fn expect_status(statuses: &mut StatusStream, wanted: Status) {
    expect_in_time(&format!("the status is {wanted:?}"), async {
        while statuses.next().await.unwrap() != wanted {}
    })
    .await;
}

/// Connects once something listens at `path`.
pub(crate) async fn wait_and_connect(path: &Path) -> Client {
    eventually_async("the socket listens", || is_listening(path)).await;
    let client = Client::connect(path).await.unwrap();
    client.with_deadline(DEADLINE)
}

/// A task that runs the future from one of the SDK's `run` methods.
pub(crate) struct RunningTask {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

impl RunningTask {
    /// Passes a shutdown signal to `run`, and spawns the future that it returns.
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
        let result = expect_in_time("the plugin stops", self.task).await;
        result.unwrap().unwrap();
    }

    /// Simulates a crash by dropping the future without signalling shutdown.
    pub(crate) async fn crash(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }

    /// Waits for the plugin to stop on its own, and returns its error.
    pub(crate) async fn wait_for_error(self) -> Error {
        let result = expect_in_time("the plugin fails", self.task).await;
        result.unwrap().unwrap_err()
    }
}

/// Captures what the SDK logs on this thread, which runs all of a test's tasks.
pub(crate) struct CapturedLog {
    file: NamedTempFile,
    _subscriber: DefaultGuard,
}

impl CapturedLog {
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

    pub(crate) async fn wait_for_text(&self, text: &str) {
        let is_logged = || fs::read_to_string(&self.file).unwrap().contains(text);
        eventually_async(&format!("{text:?} is logged"), is_logged).await;
    }
}
