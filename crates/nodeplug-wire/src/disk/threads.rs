//! The threads on which file calls are made, and how few of them a hang can take.

use std::io;
use std::path::Path;
use std::pin::pin;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::fs::Statx;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::cached::{Obstacle, obstacle};
use crate::keyed_lock::KeyedLock;

/// A call that takes this long counts as hung. A healthy one takes microseconds.
const DEADLINE: Duration = Duration::from_secs(2);
/// In effect there is no limit. With one, that many hung calls would hold up every other call.
///
/// What bounds the threads is that [`run`] uses one for each mount or path, and that each caller of
/// [`spawn`] uses one for each object that it works on. An idle thread exits after 10 s.
const MAX_THREADS: usize = usize::MAX / 2;

/// Only its pool of blocking threads is used. It is not the program's runtime, since that would
/// wait for a stuck thread when it is dropped.
static POOL: LazyLock<io::Result<Runtime>> = LazyLock::new(pool);

/// Calls that may meet the same obstacle take turns, so a mount that hangs holds one thread.
static TURNS: LazyLock<KeyedLock<Obstacle>> = LazyLock::new(KeyedLock::default);

fn pool() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(MAX_THREADS)
        .thread_name("nodeplug-disk")
        .build()
}

#[derive(Debug, thiserror::Error)]
#[error("its file system gave no answer within {0:?}; look for a mount that hangs")]
struct Hang(Duration);

/// Whether an error is that of a call which passed its deadline.
pub fn is_hang(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Hang>())
}

/// Makes a short call on `path`, on another thread.
///
/// After an error, or if the future is dropped, the call may still take effect.
///
/// # Errors
///
/// Fails if the call has not returned after 2 s. [`is_hang`] tells that error.
pub async fn run<T: Send + 'static>(
    path: &Path,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    run_within(DEADLINE, path, call).await
}

/// Like [`run`], with another deadline.
///
/// # Errors
///
/// Fails as [`run`] does.
pub async fn run_within<T: Send + 'static>(
    deadline: Duration,
    path: &Path,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    run_behind(obstacle(path), deadline, call).await
}

/// Like [`run_within`], for a call on a file that [`stat_cached`](super::stat_cached) has described.
/// This does not need the mount table, so it stays quick for thousands of different mounts.
///
/// # Errors
///
/// Fails as [`run`] does.
pub async fn run_on_file<T: Send + 'static>(
    deadline: Duration,
    file: &Statx,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let device = (file.stx_dev_major, file.stx_dev_minor);
    run_behind(Obstacle::File(device, file.stx_ino), deadline, call).await
}

async fn run_behind<T: Send + 'static>(
    obstacle: Obstacle,
    deadline: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let in_turn = async {
        let turn = TURNS.lock(obstacle).await;
        let thread = start(move || {
            // The thread keeps the turn for as long as it is stuck.
            let _turn = turn;
            call()
        });
        thread?.await.map_err(io::Error::other)
    };
    match within(deadline, in_turn).await {
        Some(result) => result,
        None => Err(io::Error::new(io::ErrorKind::TimedOut, Hang(deadline))),
    }
}

/// Waits for work that another thread does, or gives `None` after `deadline` of real time.
///
/// A user's test may have paused Tokio's clock, which then jumps ahead while that thread works.
pub async fn within<T>(deadline: Duration, work: impl Future<Output = T>) -> Option<T> {
    let started = Instant::now();
    let mut work = pin!(work);
    loop {
        let remaining = deadline.checked_sub(started.elapsed())?;
        if let Ok(result) = timeout(remaining, &mut work).await {
            return Some(result);
        }
    }
}

/// Starts `work` on another thread at once, and gives a future of its result that has no deadline.
///
/// Work that hangs keeps its thread. So hold a lock on the object that it is about, and move the
/// guard into `work` if the future can be dropped. Otherwise each retry would add a stuck thread.
///
/// The work goes on if the future is dropped. The future fails if the work panics.
pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> + Send + 'static {
    let thread = start(work);
    async { thread?.await.map_err(io::Error::other) }
}

fn start<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let pool = match &*POOL {
        Ok(pool) => pool,
        Err(error) => return Err(io::Error::new(error.kind(), error.to_string())),
    };
    // A socket or a child process that the work makes belongs to the caller's runtime.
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

    /// Leaves a call on `path` stuck until the result is dropped.
    async fn hang(path: &Path) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let error = run_within(SHORT, path, move || released.recv()).await;
        assert!(is_hang(&error.unwrap_err()));
        release
    }

    #[tokio::test]
    async fn a_path_that_hangs_takes_no_second_thread() {
        let dir = tempfile::tempdir().unwrap();
        let release = hang(dir.path()).await;

        let (ran, has_run) = mpsc::channel();
        let second = run_within(SHORT, dir.path(), move || ran.send(())).await;
        drop(release);

        assert!(is_hang(&second.unwrap_err()));
        assert!(has_run.recv().is_err());
    }

    #[tokio::test]
    async fn a_thousand_paths_that_hang_hold_up_no_other_path() {
        let dir = tempfile::tempdir().unwrap();
        let mut hangs = JoinSet::new();
        for index in 0..1000 {
            let path = dir.path().join(index.to_string());
            hangs.spawn(async move { hang(&path).await });
        }
        let _releases = hangs.join_all().await;

        assert_eq!(run_within(LONG, dir.path(), || 1).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn a_thousand_jobs_that_hang_hold_up_no_other_job() {
        let mut releases = Vec::new();
        for _ in 0..1000 {
            let (release, released) = mpsc::channel::<()>();
            drop(spawn(move || released.recv()));
            releases.push(release);
        }

        assert_eq!(within(LONG, spawn(|| 1)).await.unwrap().unwrap(), 1);
    }

    #[tokio::test]
    async fn a_path_works_again_once_its_call_has_returned() {
        let dir = tempfile::tempdir().unwrap();
        drop(hang(dir.path()).await);

        assert_eq!(run_within(LONG, dir.path(), || 1).await.unwrap(), 1);
    }
}
