//! The records of all pods in memory, and the rules for changing them.
//!
//! | Change | Takes effect | If its write fails |
//! | --- | --- | --- |
//! | Setup (`upsert`, `edit`) | Once it is written | It is discarded, and an error is returned |
//! | Teardown (`edit_for_teardown`) | At once | It stays in memory, and the write is retried |
//!
//! A change takes its pod's file lock twice: first to apply the change in memory, and then to
//! write it. The lock is fair, so all changes that queue behind one write are applied before the
//! next write starts, and share that write.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::disk::Revision;
use nodeplug_util::records::RecordStore;
use nodeplug_util::retry::{Job, Outcome, Supervisor};
use nodeplug_util::{Interrupted, KeyedLock, lock};
use tokio::sync::{OwnedMutexGuard, watch};

use super::error::Error;
use super::pod::Pod;
use super::record::Record;
use super::record_files::{CachedRecord, PodFormat};

const SAVE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// How many released pods are remembered. A node rarely runs more than 250 pods at once.
const MAX_RELEASED_UIDS: usize = 4096;

/// The records of all pods.
///
/// The methods that change a record are not cancel-safe, so their futures must run to completion.
#[derive(Debug)]
pub(super) struct Records {
    store: RecordStore<PodFormat>,
    /// The entries, keyed by pod UID.
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Held while a pod's entry is changed, and while its file is read or written.
    file_locks: KeyedLock<String>,
    /// Whether every file has been read. This is false if the directory could not be listed.
    are_all_files_read: AtomicBool,
    /// The UIDs of the pods whose records were most recently deleted, oldest first.
    released_uids: Mutex<VecDeque<String>>,
    changes: watch::Sender<()>,
    failed_saves: Supervisor<String>,
}

#[derive(Debug)]
struct Entry {
    content: CachedRecord,
    /// The revision of the file when it was last read or written.
    revision: Revision,
    uncommitted: Option<Batch>,
    /// The warning about a failed write that is being retried.
    warning: Option<String>,
}

/// The setup changes that wait for the same write.
#[derive(Debug)]
struct Batch {
    /// The entry's content with the changes applied. No reader sees it before it is written.
    draft: CachedRecord,
    result: Arc<OnceLock<Result<(), Error>>>,
}

impl Records {
    /// Loads every record. This does blocking I/O.
    #[expect(clippy::disallowed_methods, reason = "documented as blocking")]
    pub(super) fn open(dir: PathBuf) -> Self {
        let store = RecordStore::open(dir, PodFormat);
        let mut entries = BTreeMap::new();
        store.load_all(|content, revision| {
            entries.insert(content.record.uid.clone(), Entry::new(content, revision));
            Ok(())
        });
        Self {
            are_all_files_read: AtomicBool::new(store.listing_error().is_none()),
            store,
            entries: Mutex::new(entries),
            file_locks: KeyedLock::default(),
            released_uids: Mutex::default(),
            changes: watch::Sender::default(),
            failed_saves: Supervisor::default(),
        }
    }

    pub(super) fn get(&self, uid: &str) -> Option<Record> {
        self.with_entry(uid, |entry| entry.content.record.clone())
    }

    /// Calls `visit` on every record. The records are locked meanwhile, so `visit` must not block.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&Record)) {
        for entry in lock(&self.entries).values() {
            visit(&entry.content.record);
        }
    }

    /// Returns whether any record satisfies `condition`.
    pub(super) fn any(&self, condition: impl Fn(&Record) -> bool) -> bool {
        let entries = lock(&self.entries);
        entries
            .values()
            .any(|entry| condition(&entry.content.record))
    }

    /// Returns a receiver that is notified after each change to a record.
    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.store.warnings();
        let entries = lock(&self.entries);
        warnings.extend(entries.values().filter_map(|entry| entry.warning.clone()));
        warnings
    }

    pub(super) fn unusable_uids(&self) -> Vec<String> {
        self.store.load_errors().into_keys().collect()
    }

    /// Loads the pod's file if its record is not in memory, which picks up a file that has been
    /// repaired or restored. Returns an error if the file is unusable.
    pub(super) async fn ensure_loaded(&self, uid: &str) -> Result<(), Error> {
        let _file_lock = self.lock_file(uid).await;
        if lock(&self.entries).contains_key(uid) {
            return Ok(());
        }
        let adopt = |content, revision| {
            lock(&self.entries).insert(uid.to_owned(), Entry::new(content, revision));
            self.changes.send_replace(());
            Ok(())
        };
        self.store.load(uid, adopt).await.map_err(Error::node)
    }

    /// Tries again to load the files that could not be loaded before. Returns an error if any file
    /// is still unusable, because its pod may share the claim or the device that the caller is
    /// about to release.
    pub(super) async fn ensure_all_loaded(&self) -> Result<(), Error> {
        let uids = if self.are_all_files_read.load(Ordering::Acquire) {
            self.unusable_uids()
        } else {
            self.store.list().await.map_err(Error::node)?
        };
        for uid in uids {
            let result = self.ensure_loaded(&uid).await;
            result.map_err(|error| error.context("another pod may share it"))?;
        }
        self.are_all_files_read.store(true, Ordering::Release);
        Ok(())
    }

    /// Like [`edit`](Self::edit), but creates the record if it is missing.
    pub(super) async fn upsert(
        &self,
        pod: &Pod,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        let set_name_and_apply = |record: &mut Record| {
            record.namespace = pod.namespace().to_owned();
            record.name = pod.name().to_owned();
            change(record);
        };
        let file_lock = self.lock_file(pod.uid()).await;
        self.insert_if_missing(pod.uid());
        self.commit(file_lock, pod.uid(), set_name_and_apply).await
    }

    /// Changes a pod's record, if it exists, and saves it. A record that becomes empty is deleted.
    /// If the write fails, the record stays as it was.
    pub(super) async fn edit(
        &self,
        uid: &str,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        self.commit(self.lock_file(uid).await, uid, change).await
    }

    /// Like [`edit_for_teardown`](Self::edit_for_teardown), but creates the record if it is
    /// missing.
    pub(super) async fn upsert_for_teardown(&self, uid: &str, change: impl FnOnce(&mut Record)) {
        let file_lock = self.lock_file_and_commit(uid).await;
        self.insert_if_missing(uid);
        self.apply_teardown(file_lock, uid, change).await;
    }

    /// Like [`edit`](Self::edit), but if the write fails, the change stays in memory and the write
    /// is retried in the background.
    ///
    /// Teardown must work on a full disk. Its changes never add a mount or a claim, so an outdated
    /// file lists too much rather than too little. At worst, a crash repeats the teardown.
    pub(super) async fn edit_for_teardown(&self, uid: &str, change: impl FnOnce(&mut Record)) {
        let file_lock = self.lock_file_and_commit(uid).await;
        self.apply_teardown(file_lock, uid, change).await;
    }

    /// Retries the writes that have failed, and repairs the files that somebody else has deleted or
    /// replaced.
    pub(super) async fn maintain_files(&self) -> Infallible {
        let uids = || Vec::from_iter(lock(&self.entries).keys().cloned());
        tokio::select! {
            never = self.store.watch(uids, |uid| self.repair_file(uid)) => never,
            never = self.failed_saves.run(|uid| Some(SaveJob { records: self, uid })) => never,
        }
    }

    /// Loads a file that has been repaired or restored, or rewrites a file that another program has
    /// changed.
    ///
    /// The file of a pod that has been released is not loaded. It must be a backup, and would put
    /// that pod's disks and claims back into use.
    async fn repair_file(&self, uid: String) {
        if !lock(&self.released_uids).contains(&uid) {
            // A file that is still unusable stays in the warnings.
            let _ = self.ensure_loaded(&uid).await;
        }
        let _file_lock = self.lock_file_and_commit(&uid).await;
        if let Some(known_revision) = self.with_entry(&uid, |entry| entry.revision)
            && !self.store.is_unchanged(&uid, known_revision).await
        {
            self.with_entry(&uid, |entry| entry.content.is_saved = false);
            self.save_or_schedule_retry(&uid).await;
        }
    }

    /// Applies a setup change, and waits for the write that contains it.
    async fn commit(
        &self,
        file_lock: OwnedMutexGuard<()>,
        uid: &str,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        let Some(result) = self.with_entry(uid, |entry| entry.add_to_batch(change)) else {
            return Ok(());
        };
        drop(file_lock);

        let _file_lock = self.lock_file(uid).await;
        match result.get() {
            Some(result) => result.clone(),
            None => self.save(uid).await,
        }
    }

    async fn apply_teardown(
        &self,
        file_lock: OwnedMutexGuard<()>,
        uid: &str,
        change: impl FnOnce(&mut Record),
    ) {
        if self.with_entry(uid, |entry| entry.content.apply(change)) == Some(true) {
            self.changes.send_replace(());
        }
        drop(file_lock);

        let _file_lock = self.lock_file(uid).await;
        self.save_or_schedule_retry(uid).await;
    }

    async fn lock_file(&self, uid: &str) -> OwnedMutexGuard<()> {
        self.file_locks.lock(uid.to_owned()).await
    }

    /// Takes the file lock, and writes or discards any uncommitted setup changes. Those changes are
    /// kept in a draft copy of the record. If the draft were written later, it would overwrite the
    /// change that the caller is about to make.
    async fn lock_file_and_commit(&self, uid: &str) -> OwnedMutexGuard<()> {
        let file_lock = self.lock_file(uid).await;
        if self.with_entry(uid, |entry| entry.uncommitted.is_some()) == Some(true) {
            // The result can be ignored here, because the callers that made the changes receive it.
            let _ = self.save(uid).await;
        }
        file_lock
    }

    fn with_entry<T>(&self, uid: &str, use_entry: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        lock(&self.entries).get_mut(uid).map(use_entry)
    }

    // The remaining methods require the pod's file lock.

    fn insert_if_missing(&self, uid: &str) {
        let mut entries = lock(&self.entries);
        entries.entry(uid.to_owned()).or_insert_with(|| {
            // An empty record has no file, so it is already saved.
            let (record, is_saved) = (Record::new(uid, "", ""), true);
            Entry::new(CachedRecord { record, is_saved }, Revision::Missing)
        });
    }

    async fn save_or_schedule_retry(&self, uid: &str) {
        let Err(error) = self.save(uid).await else {
            return;
        };
        let warning = format!("{error}; the record is kept in memory until it can be written");
        self.with_entry(uid, |entry| {
            if entry.warning.is_none() {
                tracing::warn!("{warning}");
            }
            entry.warning = Some(warning);
        });
        self.failed_saves.schedule(uid.to_owned());
    }

    /// Writes the record if it has changed, and then commits or discards its setup changes.
    async fn save(&self, uid: &str) -> Result<(), Error> {
        let written = match self
            .with_entry(uid, |entry| entry.unsaved_content())
            .flatten()
        {
            Some((content, known_revision)) => {
                self.store.save(content, known_revision).await.map(Some)
            }
            None => Ok(None),
        };

        let mut entries = lock(&self.entries);
        let Some(entry) = entries.get_mut(uid) else {
            return Ok(());
        };
        let result = written.as_ref().map(drop).map_err(Error::node);
        let batch = entry.uncommitted.take();
        let draft = batch.map(|batch| {
            batch.result.get_or_init(|| result.clone());
            batch.draft
        });
        if let Ok(Some(revision)) = written {
            if let Some(draft) = draft {
                entry.content = draft;
                self.changes.send_replace(());
            }
            entry.content.is_saved = true;
            entry.revision = revision;
            entry.warning = None;
        }
        // A record that is saved but has no file must be empty, so remove it from memory too.
        if entry.content.is_saved && entry.revision == Revision::Missing {
            entries.remove(uid);
            let mut released_uids = lock(&self.released_uids);
            if released_uids.len() == MAX_RELEASED_UIDS {
                released_uids.pop_front();
            }
            released_uids.push_back(uid.to_owned());
        }
        result
    }
}

impl Entry {
    fn new(content: CachedRecord, revision: Revision) -> Self {
        Self {
            content,
            revision,
            uncommitted: None,
            warning: None,
        }
    }

    /// Returns the content to write and the revision to replace, unless the file is up to date.
    fn unsaved_content(&self) -> Option<(CachedRecord, Revision)> {
        let batch = self.uncommitted.as_ref();
        let content = batch.map_or(&self.content, |batch| &batch.draft);
        (!content.is_saved).then(|| (content.clone(), self.revision))
    }

    /// Applies a change to the draft, and returns the cell that will hold the write's result.
    fn add_to_batch(
        &mut self,
        change: impl FnOnce(&mut Record),
    ) -> Arc<OnceLock<Result<(), Error>>> {
        let batch = self.uncommitted.get_or_insert_with(|| Batch {
            draft: self.content.clone(),
            result: Arc::default(),
        });
        batch.draft.apply(change);
        batch.result.clone()
    }
}

/// Retries the write of one pod's record.
struct SaveJob<'a> {
    records: &'a Records,
    uid: String,
}

impl Job for SaveJob<'_> {
    fn backoff(&self) -> Backoff {
        SAVE_BACKOFF
    }

    async fn attempt(&mut self) -> Result<Outcome, Interrupted> {
        let _file_lock = self.records.lock_file(&self.uid).await;
        Ok(match self.records.save(&self.uid).await {
            Ok(()) => Outcome::Finished,
            Err(_) => Outcome::Retry,
        })
    }
}
