//! Runs the [`Ledger`] on a thread for the disk, one job at a time.
//!
//! The changes that are queued while one job runs share the next: one write for all releases, and
//! one for all allocations.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use nodeplug_wire::disk::{self, Symlink};
use nodeplug_wire::text::{printable, with_causes};
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard, oneshot};

use super::error::Error;
use super::inventory::SharedInventory;
use super::ledger::{Applied, Change, Ledger, Problem};
use crate::runtime::Revision;
use crate::runtime::{lock, may_log};

/// A disk that takes this long counts as hung. A busy one can take seconds for a sync.
const DEADLINE: Duration = Duration::from_secs(20);

/// The inventory and its file.
#[derive(Debug)]
pub(super) struct Store {
    pub(super) inventory: Arc<SharedInventory>,
    path: PathBuf,
    /// Locked only on a thread for the disk.
    ledger: Mutex<Ledger>,
    /// A job keeps its turn until it ends, so a disk that hangs takes one thread.
    turn: Arc<AsyncMutex<()>>,
    /// The same for callers that cannot await. They cannot wait for a task that is next in `turn`.
    blocking_turn: Arc<AsyncMutex<()>>,
    queue: Mutex<Vec<Queued>>,
    last_job: Mutex<LastJob>,
    /// Notified when a job has left a new warning, so that the keeper starts to retry.
    pub(super) new_warning: Notify,
}

#[derive(Debug)]
struct Queued {
    change: Change,
    reply: oneshot::Sender<Result<Applied, Problem>>,
}

/// How the last job left things.
#[derive(Debug, Default)]
struct LastJob {
    /// The revision of the file, if all was well.
    sound_revision: Option<Revision>,
    /// Why allocating is refused.
    refusal: Option<Problem>,
    /// Which releases have not been written because of that.
    unsaved_releases: Option<String>,
}

impl Store {
    /// Reads the file, if it is there. This blocks on the disk.
    pub(super) fn open(path: PathBuf) -> Self {
        let path = std::path::absolute(&path).unwrap_or(path);
        let inventory = Arc::<SharedInventory>::default();
        let mut ledger = Ledger::new(path.clone(), inventory.clone());
        let problem = ledger.read().err();
        let last_job = LastJob::after(&ledger, problem);
        if let Some(refusal) = &last_job.refusal {
            tracing::warn!("{}", refusal.to_error());
        }
        Self {
            inventory,
            path,
            ledger: Mutex::new(ledger),
            turn: Arc::default(),
            blocking_turn: Arc::default(),
            queue: Mutex::default(),
            last_job: Mutex::new(last_job),
            new_warning: Notify::new(),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Why allocating was refused, when the file was last looked at.
    fn refusal(&self) -> Option<Error> {
        let last_job = lock(&self.last_job);
        last_job.refusal.as_ref().map(Problem::to_error)
    }

    /// The refusal as a message, with what waits to be written.
    pub(super) fn warning(&self) -> Option<String> {
        lock(&self.last_job).warning()
    }

    /// Whether the file is known to hold every allocation, by a look that cannot block.
    #[expect(clippy::disallowed_methods, reason = "the file is cached")]
    pub(super) fn is_sound(&self) -> bool {
        let revision = match disk::open_cached(&self.path, Symlink::Follow) {
            Some(Ok(file)) => file.metadata().ok().as_ref().map(Revision::of),
            Some(Err(_)) => Some(Revision::Missing),
            None => None,
        };
        revision.is_some() && revision == lock(&self.last_job).sound_revision
    }

    /// Brings the file and the inventory into step, and fails if allocating has to be refused.
    ///
    /// If the future is dropped, a job that has started goes on.
    pub(super) async fn sync(self: &Arc<Self>) -> Result<(), Error> {
        self.run_job_in_time().await?;
        match self.refusal() {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    /// Syncs, and then copies the allocations to a held file. This has no deadline of its own.
    pub(super) async fn checkpoint(self: &Arc<Self>) -> Result<(), Error> {
        self.sync().await?;
        let (store, turn) = (self.clone(), self.turn.clone().lock_owned().await);
        let written = disk::spawn(move || {
            let _turn = turn;
            lock(&store.ledger).checkpoint()
        });
        let written = written.await.map_err(|_| Error::Stopping)?;
        written.map_err(|problem| problem.to_error())
    }

    /// For a release, which is not refused in a conflict, and must not queue behind a hang.
    pub(super) async fn fail_if_hung(self: &Arc<Self>) -> Result<(), Error> {
        if self.is_sound() {
            return Ok(());
        }
        self.run_job_in_time().await
    }

    async fn run_job_in_time(self: &Arc<Self>) -> Result<(), Error> {
        let job = async { self.start_job(self.turn.clone().lock_owned().await).await };
        match disk::within(DEADLINE, job).await {
            Some(Ok(())) => Ok(()),
            Some(Err(_)) => Err(Error::Stopping),
            None => Err(self.note_hang()),
        }
    }

    /// Starts a job for a caller that cannot await, unless its last job is still running. The
    /// channel closes when the job has ended, or at once if none was started.
    pub(super) fn sync_in_background(self: &Arc<Self>) -> mpsc::Receiver<()> {
        let (done, is_done) = mpsc::channel();
        if let Ok(turn) = self.blocking_turn.clone().try_lock_owned() {
            let store = self.clone();
            drop(disk::spawn(move || {
                store.run_job();
                drop(turn);
                drop(done);
            }));
        }
        is_done
    }

    /// Makes a change. This has no deadline, since until the write ends nobody can tell whether
    /// the devices are free. The future must be run to completion.
    pub(super) async fn commit(self: &Arc<Self>, change: Change) -> Result<Applied, Error> {
        let (reply, mut replied) = oneshot::channel();
        lock(&self.queue).push(Queued { change, reply });

        let mut written = pin!(async {
            tokio::select! {
                // Another's job may have taken the change along.
                biased;
                result = &mut replied => result,
                turn = self.turn.clone().lock_owned() => {
                    drop(self.start_job(turn));
                    replied.await
                }
            }
        });
        let result = match disk::within(DEADLINE, &mut written).await {
            Some(result) => result,
            None => {
                // Later requests then fail at their own deadline, and never get as far as this.
                self.note_hang();
                written.await
            }
        };
        match result {
            Ok(Ok(applied)) => Ok(applied),
            Ok(Err(problem)) => Err(problem.to_error()),
            Err(_) => Err(Error::Stopping),
        }
    }

    fn start_job(
        self: &Arc<Self>,
        turn: OwnedMutexGuard<()>,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        let store = self.clone();
        disk::spawn(move || {
            store.run_job();
            drop(turn);
        })
    }

    /// This blocks on the disk.
    fn run_job(&self) {
        let mut ledger = lock(&self.ledger);
        let queued = std::mem::take(&mut *lock(&self.queue));
        // Releases get a write of their own, since only they succeed on a full disk.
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

    fn write_batch(&self, ledger: &mut Ledger, queued: Vec<Queued>) {
        let changes: Vec<_> = queued.iter().map(|queued| queued.change.clone()).collect();
        let result = ledger.sync(&changes);

        // A change that could not be written is its caller's failure, and leaves the file sound.
        let problem = match &result {
            Err(problem @ Problem::Write { .. }) if ledger.sound_revision().is_some() => {
                if queued.is_empty() && may_log("the allocation file") {
                    tracing::warn!("{}", with_causes(&problem.to_error()));
                }
                None
            }
            Ok(_) if ledger.unsaved_releases().is_some() => ledger.sync(&[]).err(),
            result => result.as_ref().err().cloned(),
        };
        self.record(LastJob::after(ledger, problem));

        // A caller is gone only if the runtime is shutting down.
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

    fn note_hang(&self) -> Error {
        let message = printable(&format!(
            "{} gives no answer, so allocations are refused; look for a disk or a mount that hangs",
            self.path.display()
        ));
        self.record(LastJob {
            sound_revision: None,
            refusal: Some(Problem::Unusable(message.clone())),
            unsaved_releases: None,
        });
        Error::UnusableFile(message)
    }

    fn record(&self, job: LastJob) {
        let warning = job.warning();
        let earlier = std::mem::replace(&mut *lock(&self.last_job), job);
        if warning == earlier.warning() {
            return;
        }
        // The manager's warning is worth a look to those who watch the inventory.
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

impl LastJob {
    fn after(ledger: &Ledger, problem: Option<Problem>) -> Self {
        let conflict = ledger
            .conflict()
            .map(|message| Problem::Unusable(message.into()));
        let refusal = problem.or(conflict);
        Self {
            sound_revision: ledger.sound_revision().filter(|_| refusal.is_none()),
            refusal,
            unsaved_releases: ledger.unsaved_releases(),
        }
    }

    fn warning(&self) -> Option<String> {
        let refusal = with_causes(&self.refusal.as_ref()?.to_error());
        Some(match &self.unsaved_releases {
            Some(note) => format!("{refusal}; {note}"),
            None => refusal,
        })
    }
}

impl Problem {
    /// Each caller of a shared write gets an error of its own.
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
