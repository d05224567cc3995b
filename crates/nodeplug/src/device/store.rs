//! Runs the [`Ledger`], which reads and writes the allocation file, on a blocking thread, one job
//! at a time.
//!
//! The changes that are queued while a job runs are batched into the next job, which makes one
//! write for all releases and one for all allocations.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use nodeplug_util::Interrupted;
use nodeplug_util::disk::{self, Symlink};
use nodeplug_util::text::{printable, with_causes};
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard, oneshot};

use super::error::Error;
use super::inventory::SharedInventory;
use super::ledger::{Change, Ledger, Outcome, SyncError};
use crate::runtime::Revision;
use crate::runtime::{lock, may_log};

/// The disk is considered hung if a job takes this long. The deadline is long because a busy disk
/// can take seconds for an `fsync`.
const DISK_DEADLINE: Duration = Duration::from_secs(20);

/// The inventory, together with the allocation file that persists it.
#[derive(Debug)]
pub(super) struct Store {
    pub(super) inventory: Arc<SharedInventory>,
    path: PathBuf,
    /// Locked only on a blocking thread.
    ledger: Mutex<Ledger>,
    /// A job holds this lock until it ends, so a hung disk ties up only one thread.
    job_lock: Arc<AsyncMutex<()>>,
    /// Like `job_lock`, but for synchronous callers. They need a separate lock, because they cannot
    /// wait for an async task that is queued on `job_lock`.
    background_job_lock: Arc<AsyncMutex<()>>,
    queue: Mutex<Vec<QueuedChange>>,
    last_job: Mutex<JobStatus>,
    /// Notified when a job has produced a new warning, so that the monitor starts to retry.
    pub(super) new_warning: Notify,
}

#[derive(Debug)]
struct QueuedChange {
    change: Change,
    reply: oneshot::Sender<Result<Outcome, SyncError>>,
}

/// The state after the most recent job.
#[derive(Debug, Default)]
struct JobStatus {
    /// The file's revision, if the file was in sync and usable.
    synced_revision: Option<Revision>,
    /// The reason why allocations are refused.
    refusal: Option<SyncError>,
    /// A message about the releases that have not been written because of the problem in `refusal`.
    unsaved_releases_message: Option<String>,
}

impl Store {
    /// Creates the store, and reads the file if it exists. This does blocking I/O.
    pub(super) fn open(path: PathBuf) -> Self {
        let path = std::path::absolute(&path).unwrap_or(path);
        let inventory = Arc::<SharedInventory>::default();
        let mut ledger = Ledger::new(path.clone(), inventory.clone());
        let error = ledger.load().err();
        let last_job = JobStatus::from_ledger(&ledger, error);
        if let Some(refusal) = &last_job.refusal {
            tracing::warn!("{}", refusal.to_error());
        }
        Self {
            inventory,
            path,
            ledger: Mutex::new(ledger),
            job_lock: Arc::default(),
            background_job_lock: Arc::default(),
            queue: Mutex::default(),
            last_job: Mutex::new(last_job),
            new_warning: Notify::new(),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the reason why allocations are refused, as of the last check of the file.
    fn refusal_error(&self) -> Option<Error> {
        let last_job = lock(&self.last_job);
        last_job.refusal.as_ref().map(SyncError::to_error)
    }

    /// Returns a message that says why allocations are refused, and lists any releases that are not
    /// on disk yet.
    pub(super) fn warning(&self) -> Option<String> {
        lock(&self.last_job).warning()
    }

    /// Whether the file is known to contain every allocation. This check never blocks: it returns
    /// `false` if the path is not in the kernel's dentry cache.
    #[expect(clippy::disallowed_methods, reason = "the file is cached")]
    pub(super) fn is_in_sync(&self) -> bool {
        let revision = match disk::open_cached(&self.path, Symlink::Follow) {
            Some(Ok(file)) => file.metadata().ok().as_ref().map(Revision::from_metadata),
            Some(Err(_)) => Some(Revision::Missing),
            None => None,
        };
        revision.is_some() && revision == lock(&self.last_job).synced_revision
    }

    /// Syncs the file with the inventory, and returns an error if allocations must be refused.
    ///
    /// If the future is dropped, a job that has started keeps running.
    pub(super) async fn sync(self: &Arc<Self>) -> Result<(), Error> {
        self.run_job_with_deadline().await?;
        match self.refusal_error() {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    /// Syncs, and then copies the allocations to a held file next to the allocation file. Writing
    /// the copy has no deadline.
    pub(super) async fn checkpoint(self: &Arc<Self>) -> Result<(), Error> {
        self.sync().await?;
        let (store, guard) = (self.clone(), self.job_lock.clone().lock_owned().await);
        let pending_write = disk::spawn(move || {
            let _guard = guard;
            lock(&store.ledger).checkpoint()
        });
        let written = pending_write.await.map_err(|_| job_panic_error())?;
        written.map_err(|problem| problem.to_error())
    }

    /// Returns an error if the disk is hung. A release calls this so that it does not queue behind
    /// a hung write. A release cannot use `sync` for that check, because `sync` fails while the
    /// file conflicts with the inventory, and releases are still allowed then.
    pub(super) async fn fail_if_hung(self: &Arc<Self>) -> Result<(), Error> {
        if self.is_in_sync() {
            return Ok(());
        }
        self.run_job_with_deadline().await
    }

    async fn run_job_with_deadline(self: &Arc<Self>) -> Result<(), Error> {
        let job = async {
            self.start_job(self.job_lock.clone().lock_owned().await)
                .await
        };
        match disk::wall_clock_timeout(DISK_DEADLINE, job).await {
            Some(Ok(())) => Ok(()),
            Some(Err(_)) => Err(job_panic_error()),
            None => Err(self.record_hang()),
        }
    }

    /// Starts a job for a synchronous caller, unless the last job that this method started is still
    /// running. The channel closes when the job has ended, or immediately if no job was started.
    pub(super) fn sync_in_background(self: &Arc<Self>) -> mpsc::Receiver<()> {
        let (done_tx, done_rx) = mpsc::channel();
        if let Ok(guard) = self.background_job_lock.clone().try_lock_owned() {
            let store = self.clone();
            drop(disk::spawn(move || {
                store.run_job();
                drop(guard);
                drop(done_tx);
            }));
        }
        done_rx
    }

    /// Writes a change and applies it. This has no deadline, because until the write finishes, the
    /// manager cannot tell whether the devices are free. The future must be run to completion.
    pub(super) async fn commit(self: &Arc<Self>, change: Change) -> Result<Outcome, Error> {
        let (reply, mut reply_rx) = oneshot::channel();
        lock(&self.queue).push(QueuedChange { change, reply });

        let mut pending_write = pin!(async {
            tokio::select! {
                // Another caller's job may already have written this change.
                biased;
                result = &mut reply_rx => result,
                guard = self.job_lock.clone().lock_owned() => {
                    drop(self.start_job(guard));
                    reply_rx.await
                }
            }
        });
        let result = match disk::wall_clock_timeout(DISK_DEADLINE, &mut pending_write).await {
            Some(result) => result,
            None => {
                // Recording the hang makes `is_in_sync` return `false`. Later requests then run a
                // job with a deadline first and fail there, instead of waiting here without a
                // deadline.
                self.record_hang();
                pending_write.await
            }
        };
        match result {
            Ok(Ok(applied)) => Ok(applied),
            Ok(Err(problem)) => Err(problem.to_error()),
            Err(_) => Err(job_panic_error()),
        }
    }

    fn start_job(
        self: &Arc<Self>,
        guard: OwnedMutexGuard<()>,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        let store = self.clone();
        disk::spawn(move || {
            store.run_job();
            drop(guard);
        })
    }

    /// Writes the queued changes. This does blocking I/O.
    fn run_job(&self) {
        let mut ledger = lock(&self.ledger);
        let queued = std::mem::take(&mut *lock(&self.queue));
        // Write the releases in a batch of their own. On a full disk, a batch succeeds only if it
        // contains nothing but releases.
        let (releases, additions): (Vec<_>, Vec<_>) = queued
            .into_iter()
            .partition(|queued| matches!(queued.change, Change::Release { .. }));
        if releases.is_empty() {
            return self.write_batch(&mut ledger, additions);
        }
        self.write_batch(&mut ledger, releases);
        if !additions.is_empty() {
            self.write_batch(&mut ledger, additions);
        }
    }

    fn write_batch(&self, ledger: &mut Ledger, queued: Vec<QueuedChange>) {
        let changes: Vec<_> = queued.iter().map(|queued| queued.change.clone()).collect();
        let result = ledger.sync(&changes);

        // If writing a change fails but the file still matches the inventory, only the change's
        // caller gets the error. Later allocations are not refused.
        let sync_error = match &result {
            Err(problem @ SyncError::Write { .. }) if ledger.synced_revision().is_some() => {
                if queued.is_empty() && may_log("the allocation file") {
                    tracing::warn!("{}", with_causes(&problem.to_error()));
                }
                None
            }
            Ok(_) if ledger.describe_unsaved_releases().is_some() => ledger.sync(&[]).err(),
            result => result.as_ref().err().cloned(),
        };
        self.record_status(JobStatus::from_ledger(ledger, sync_error));

        // Sending a reply fails only if the runtime is shutting down.
        match result {
            Ok(applied) => {
                for (queued, applied) in queued.into_iter().zip(applied) {
                    let _ = queued.reply.send(Ok(applied));
                }
            }
            Err(problem) => {
                for queued in queued {
                    let _ = queued.reply.send(Err(problem.clone()));
                }
            }
        }
    }

    fn record_hang(&self) -> Error {
        let message = printable(&format!(
            "{} is not responding, so allocations are refused; check for a hung disk or mount",
            self.path.display()
        ));
        self.record_status(JobStatus {
            synced_revision: None,
            refusal: Some(SyncError::Unusable(message.clone())),
            unsaved_releases_message: None,
        });
        Error::UnusableFile(message)
    }

    fn record_status(&self, status: JobStatus) {
        let warning = status.warning();
        let earlier = std::mem::replace(&mut *lock(&self.last_job), status);
        if warning == earlier.warning() {
            return;
        }
        // Wake the inventory's watchers, so that they see the manager's new warning.
        self.inventory.edit(|_| {});
        if warning.is_some() {
            self.new_warning.notify_one();
        }
        if let Some(warning) = warning
            && may_log("the allocation file")
        {
            tracing::warn!("{warning}");
        }
    }
}

/// Returns the error for a request whose task has panicked, or has been stopped by a shutdown.
pub(super) fn interruption_error(reason: Interrupted) -> Error {
    match reason {
        Interrupted::Panicked => Error::Panicked,
        Interrupted::Stopping => Error::Stopping,
    }
}

/// Returns the error for a job that ended without a result. A shutdown does not stop the disk
/// threads, so only a panic can cause that.
fn job_panic_error() -> Error {
    interruption_error(Interrupted::Panicked)
}

impl JobStatus {
    fn from_ledger(ledger: &Ledger, error: Option<SyncError>) -> Self {
        let refusal = error.or_else(|| Some(SyncError::Unusable(ledger.refusal_reason()?.into())));
        Self {
            synced_revision: ledger.synced_revision().filter(|_| refusal.is_none()),
            refusal,
            unsaved_releases_message: ledger.describe_unsaved_releases(),
        }
    }

    fn warning(&self) -> Option<String> {
        let refusal = with_causes(&self.refusal.as_ref()?.to_error());
        Some(match &self.unsaved_releases_message {
            Some(note) => format!("{refusal}; {note}"),
            None => refusal,
        })
    }
}

impl SyncError {
    /// Creates a new `Error` each time, because every caller of a batched write needs its own.
    fn to_error(&self) -> Error {
        match self {
            Self::Unusable(message) => Error::UnusableFile(message.clone()),
            Self::Write { path, error } => {
                let copy = match error.raw_os_error() {
                    Some(code) => io::Error::from_raw_os_error(code),
                    None => io::Error::new(error.kind(), error.to_string()),
                };
                Error::Write(path.clone(), copy)
            }
        }
    }
}
