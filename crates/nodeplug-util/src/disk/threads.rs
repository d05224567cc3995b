//! The thread pool for file system calls. It limits how many threads a hung mount can block.

use std::io;
use std::path::Path;
use std::pin::pin;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::fs::Statx;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::cached::{BlockingKey, blocking_key};
use crate::keyed_lock::KeyedLock;

/// A call that takes this long is considered hung. A normal call takes microseconds.
const DEADLINE: Duration = Duration::from_secs(2);
/// The pool is effectively unlimited. Otherwise hung calls could occupy every thread, and block all
/// other calls.
///
/// The number of threads is bounded by the callers instead: [`run`] uses one thread per mount or
/// path, and each caller of [`spawn`] uses one per resource that it works on, such as a state file
/// or a volume. An idle thread exits after 10 s.
const MAX_THREADS: usize = usize::MAX / 2;

/// A runtime that is used only for its pool of blocking threads. The program's own runtime is
/// unsuitable, since dropping a runtime waits for all its blocking threads, including hung ones.
static POOL: LazyLock<io::Result<Runtime>> = LazyLock::new(build_pool);

/// Serializes the calls that may block on the same resource, so that a hung mount blocks only one
/// thread.
static LOCKS: LazyLock<KeyedLock<BlockingKey>> = LazyLock::new(KeyedLock::default);

fn build_pool() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(MAX_THREADS)
        .thread_name("nodeplug-disk")
        .build()
}

#[derive(Debug, thiserror::Error)]
#[error("its file system did not respond within {0:?}; look for a mount that hangs")]
struct HangError(Duration);

/// Returns whether `error` means that a file system call timed out.
pub fn is_hang(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<HangError>())
}

/// Runs a short file system call for `path` on another thread.
///
/// The call may still take effect after a timeout, or after the future is dropped.
///
/// # Errors
///
/// Returns an error if the call has not returned after 2 s. Use [`is_hang`] to recognize that
/// error.
pub async fn run<T: Send + 'static>(
    path: &Path,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    run_within(DEADLINE, path, call).await
}

/// Like [`run`], but with a custom deadline.
///
/// # Errors
///
/// Returns the same errors as [`run`].
pub async fn run_within<T: Send + 'static>(
    deadline: Duration,
    path: &Path,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    run_serialized(blocking_key(path), deadline, call).await
}

/// Like [`run_within`], for a call on a file whose attributes came from
/// [`stat_cached`](super::stat_cached). This does not read the mount table, so it stays fast with
/// thousands of different mounts.
///
/// # Errors
///
/// Returns the same errors as [`run`].
pub async fn run_on_file<T: Send + 'static>(
    deadline: Duration,
    file: &Statx,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let device = (file.stx_dev_major, file.stx_dev_minor);
    run_serialized(BlockingKey::File(device, file.stx_ino), deadline, call).await
}

async fn run_serialized<T: Send + 'static>(
    key: BlockingKey,
    deadline: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let locked_call = async {
        let guard = LOCKS.lock(key).await;
        let thread = spawn_on_pool(move || {
            // The thread holds the lock until the call returns, even after a timeout.
            let _guard = guard;
            call()
        });
        thread?.await.map_err(io::Error::other)
    };
    match wall_clock_timeout(deadline, locked_call).await {
        Some(result) => result,
        None => Err(io::Error::new(io::ErrorKind::TimedOut, HangError(deadline))),
    }
}

/// Waits for work on another thread. Returns `None` after `deadline` of wall-clock time.
///
/// `tokio::time::timeout` alone is not enough. A user's test may have paused Tokio's clock, which
/// then advances automatically while the other thread is still working.
pub async fn wall_clock_timeout<T>(deadline: Duration, work: impl Future<Output = T>) -> Option<T> {
    let started = Instant::now();
    let mut work = pin!(work);
    loop {
        let remaining = deadline.checked_sub(started.elapsed())?;
        if let Ok(result) = timeout(remaining, &mut work).await {
            return Some(result);
        }
    }
}

/// Starts `work` on another thread immediately, and returns a future for its result. There is no
/// deadline.
///
/// If `work` hangs, its thread stays blocked. The caller must therefore hold a lock on the resource
/// that `work` operates on. If the future can be dropped, move the lock's guard into `work`.
/// Otherwise each retry would add another hung thread.
///
/// The work continues if the future is dropped. The future returns an error if the work panics.
pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> + Send + 'static {
    let thread = spawn_on_pool(work);
    async { thread?.await.map_err(io::Error::other) }
}

fn spawn_on_pool<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let pool = match &*POOL {
        Ok(pool) => pool,
        Err(error) => return Err(io::Error::new(error.kind(), error.to_string())),
    };
    // Enter the caller's runtime, so that any socket or child process that the work creates is
    // registered with that runtime.
    let callers_runtime = Handle::try_current().ok();
    Ok(pool.spawn_blocking(move || {
        let _entered = callers_runtime.as_ref().map(Handle::enter);
        work()
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::task::JoinSet;

    use super::*;

    const SHORT: Duration = Duration::from_millis(20);
    const LONG: Duration = Duration::from_secs(60);

    /// Starts a call on `path` that hangs until the returned sender is dropped.
    async fn start_hung_call(path: &Path) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let error = run_within(SHORT, path, move || released.recv()).await;
        assert!(is_hang(&error.unwrap_err()));
        release
    }

    #[tokio::test]
    async fn a_hung_path_blocks_only_one_thread() {
        let dir = tempfile::tempdir().unwrap();
        let release = start_hung_call(dir.path()).await;

        let (ran, has_run) = mpsc::channel();
        let second = run_within(SHORT, dir.path(), move || ran.send(())).await;
        drop(release);

        assert!(is_hang(&second.unwrap_err()));
        assert!(has_run.recv().is_err());
    }

    #[tokio::test]
    async fn a_thousand_hung_paths_do_not_block_other_paths() {
        let dir = tempfile::tempdir().unwrap();
        let mut hangs = JoinSet::new();
        for index in 0..1000 {
            let path = dir.path().join(index.to_string());
            hangs.spawn(async move { start_hung_call(&path).await });
        }
        let _releases = hangs.join_all().await;

        assert_eq!(run_within(LONG, dir.path(), || 1).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn a_thousand_hung_jobs_do_not_block_other_jobs() {
        let mut releases = Vec::new();
        for _ in 0..1000 {
            let (release, released) = mpsc::channel::<()>();
            drop(spawn(move || released.recv()));
            releases.push(release);
        }

        assert_eq!(
            wall_clock_timeout(LONG, spawn(|| 1))
                .await
                .unwrap()
                .unwrap(),
            1
        );
    }

    #[tokio::test]
    async fn a_path_works_again_once_its_call_has_returned() {
        let dir = tempfile::tempdir().unwrap();
        drop(start_hung_call(dir.path()).await);

        assert_eq!(run_within(LONG, dir.path(), || 1).await.unwrap(), 1);
    }
}
