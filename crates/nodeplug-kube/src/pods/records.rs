//! The store for pod records. It keeps all records in memory, and each one in its own file.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::disk::{self, Revision, StateFile, WriteError};
use nodeplug_util::text::printable;
use nodeplug_util::{KeyedLock, lock};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::error::Error;
use super::pod::{Pod, check_uid};
use super::record::Record;

const SUFFIX: &str = ".json";
/// The size limit for a record file. Each volume takes about half a kilobyte.
const MAX_BYTES: u64 = 16 << 20;
const SAVE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// The records of all pods.
///
/// The methods that change a record are not cancel-safe, so their futures must run to completion.
#[derive(Debug)]
pub(super) struct Records {
    dir: PathBuf,
    table: Mutex<Table>,
    /// Held while a pod's file is read or written.
    file_locks: KeyedLock<String>,
    changes: watch::Sender<()>,
    /// Wakes [`retry_failed_saves`](Self::retry_failed_saves).
    save_failed: Notify,
}

/// All maps are keyed by pod UID.
#[derive(Debug, Default)]
struct Table {
    entries: BTreeMap<String, Entry>,
    /// The error for each file that cannot be loaded.
    unusable: BTreeMap<String, String>,
    /// The write error for each file that is older than its record in memory.
    outdated: BTreeMap<String, String>,
    /// The error from listing the directory, if that failed.
    list_error: Option<String>,
}

#[derive(Debug, Clone)]
struct Entry {
    record: Record,
    /// The record as it was last read from or written to the file.
    saved: Option<Record>,
    revision: Revision,
}

impl Records {
    /// Loads every record. This does blocking I/O.
    pub(super) fn open(dir: PathBuf) -> Self {
        remove_stale_temporaries(&dir);
        let mut table = Table::default();
        match uids_in(&dir) {
            Ok(uids) => {
                for uid in uids {
                    table.load(&uid, read(&file_of(&dir, &uid), &uid));
                }
            }
            Err(error) => {
                let dir = dir.display();
                table.list_error = Some(printable(&format!(
                    "cannot list the pods in {dir}: {error}; fix the problem and restart"
                )));
            }
        }
        Self {
            dir,
            table: Mutex::new(table),
            file_locks: KeyedLock::default(),
            changes: watch::Sender::default(),
            save_failed: Notify::new(),
        }
    }

    pub(super) fn get(&self, uid: &str) -> Option<Record> {
        let table = lock(&self.table);
        table.entries.get(uid).map(|entry| entry.record.clone())
    }

    /// Calls `visit` on every record. The table is locked meanwhile, so `visit` must not block.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&Record)) {
        for entry in lock(&self.table).entries.values() {
            visit(&entry.record);
        }
    }

    /// Returns whether any record satisfies `condition`.
    pub(super) fn any(&self, condition: impl Fn(&Record) -> bool) -> bool {
        let table = lock(&self.table);
        table.entries.values().any(|entry| condition(&entry.record))
    }

    /// Returns a receiver that is notified after each change to a record.
    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let table = lock(&self.table);
        let warnings = table.list_error.iter().chain(table.unusable.values());
        warnings.chain(table.outdated.values()).cloned().collect()
    }

    /// Loads the pod's file if its record is not in memory, which picks up a file that has been
    /// repaired or restored. Returns an error if the file is unusable.
    pub(super) async fn check(&self, uid: &str) -> Result<(), Error> {
        let _file_lock = self.file_locks.lock(uid.to_owned()).await;
        if lock(&self.table).entries.contains_key(uid) {
            return Ok(());
        }

        let (file, owned) = (file_of(&self.dir, uid), uid.to_owned());
        let found = disk::spawn(move || read(&file, &owned)).await;
        let mut table = lock(&self.table);
        table.load(uid, found.map_err(Error::retryable)?);
        self.changes.send_replace(());
        match table.unusable.get(uid) {
            Some(problem) => Err(Error::retryable(problem)),
            None => Ok(()),
        }
    }

    /// Returns an error if any record is unusable. The pod of such a record may share the claim or
    /// the device that the caller is about to release.
    pub(super) async fn check_all(&self) -> Result<(), Error> {
        if let Some(problem) = &lock(&self.table).list_error {
            return Err(Error::retryable(problem));
        }
        for uid in self.unusable_uids() {
            let result = self.check(&uid).await;
            result.map_err(|error| error.context("another pod may share it"))?;
        }
        Ok(())
    }

    pub(super) fn unusable_uids(&self) -> Vec<String> {
        lock(&self.table).unusable.keys().cloned().collect()
    }

    /// Changes a pod's record and saves it. The record is created if it does not exist.
    pub(super) async fn add(
        &self,
        pod: &Pod,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        let blank = Record::new(pod.uid(), pod.namespace(), pod.name());
        let name_and_change = |record: &mut Record| {
            // `add_for_teardown` may have created the record without a name.
            record.namespace = pod.namespace().to_owned();
            record.name = pod.name().to_owned();
            change(record);
        };
        self.insert_and_change(blank, name_and_change);
        self.save(pod.uid()).await
    }

    /// Like [`edit_for_teardown`](Self::edit_for_teardown), but creates the record if it is
    /// missing.
    pub(super) async fn add_for_teardown(&self, uid: &str, change: impl FnOnce(&mut Record)) {
        self.insert_and_change(Record::new(uid, "", ""), change);
        self.edit_for_teardown(uid, |_| {}).await;
    }

    fn insert_and_change(&self, blank: Record, change: impl FnOnce(&mut Record)) {
        let mut table = lock(&self.table);
        let entry = table.entries.entry(blank.uid.clone()).or_insert(Entry {
            record: blank,
            saved: None,
            revision: Revision::Missing,
        });
        change(&mut entry.record);
    }

    /// Like [`edit`](Self::edit), but a failed write is retried in the background instead of
    /// returning an error.
    ///
    /// Teardown must work on a full disk. Its changes only remove entries, so an outdated file
    /// lists too much rather than too little. At worst, the teardown is repeated after a crash.
    pub(super) async fn edit_for_teardown(&self, uid: &str, change: impl FnOnce(&mut Record)) {
        let Err(error) = self.edit(uid, change).await else {
            return;
        };
        let warning = format!("{error}; the record is kept in memory until it can be written");
        let earlier = lock(&self.table)
            .outdated
            .insert(uid.to_owned(), warning.clone());
        if earlier.is_none() {
            tracing::warn!("{warning}");
        }
        self.save_failed.notify_one();
    }

    /// Keeps retrying the writes that failed during a teardown.
    pub(super) async fn retry_failed_saves(&self) -> Infallible {
        let mut backoff = SAVE_BACKOFF;
        loop {
            let uids = Vec::from_iter(lock(&self.table).outdated.keys().cloned());
            if uids.is_empty() {
                backoff.reset();
                self.save_failed.notified().await;
                continue;
            }
            sleep(backoff.next_delay()).await;
            for uid in uids {
                // If the write fails again, the record stays in `outdated` and is retried.
                let _ = self.save(&uid).await;
            }
        }
    }

    /// Changes a pod's record, if it exists, and saves it. A record that becomes empty is deleted.
    pub(super) async fn edit(
        &self,
        uid: &str,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        if let Some(entry) = lock(&self.table).entries.get_mut(uid) {
            change(&mut entry.record);
        }
        self.save(uid).await
    }

    /// Writes a pod's record to its file. All changes that are made while a write is in progress
    /// are batched into the next write.
    async fn save(&self, uid: &str) -> Result<(), Error> {
        let _file_lock = self.file_locks.lock(uid.to_owned()).await;
        let entry = lock(&self.table).entries.get(uid).cloned();
        let Some(entry) = entry.filter(|entry| entry.saved.as_ref() != Some(&entry.record)) else {
            lock(&self.table).outdated.remove(uid);
            return Ok(());
        };
        self.changes.send_replace(());

        let (file, record) = (file_of(&self.dir, uid), entry.record.clone());
        let written = disk::spawn(move || write(&file, &record, entry.revision)).await;
        let revision = written.flatten().map_err(|error| {
            let file = file_of(&self.dir, uid);
            Error::retryable(format!("cannot write {}: {error}", file.path().display()))
        })?;

        let mut table = lock(&self.table);
        table.outdated.remove(uid);
        if let Some(current) = table.entries.get_mut(uid) {
            if current.record.is_empty() && entry.record.is_empty() {
                table.entries.remove(uid);
            } else {
                current.saved = Some(entry.record);
                current.revision = revision;
            }
        }
        Ok(())
    }
}

impl Table {
    fn load(&mut self, uid: &str, found: Result<Option<Entry>, String>) {
        let before = self.unusable.remove(uid);
        match found {
            Ok(None) => {}
            Ok(Some(entry)) => {
                self.entries.entry(uid.to_owned()).or_insert(entry);
            }
            Err(problem) => {
                if before.as_ref() != Some(&problem) {
                    tracing::warn!("{problem}");
                }
                self.unusable.insert(uid.to_owned(), problem);
            }
        }
    }
}

fn file_of(dir: &Path, uid: &str) -> StateFile {
    StateFile::new(dir.join(format!("{uid}{SUFFIX}")))
}

#[expect(clippy::disallowed_methods, reason = "documented as blocking")]
fn remove_stale_temporaries(dir: &Path) {
    disk::remove_stale_temporaries(dir, |name| name.ends_with(SUFFIX));
}

#[expect(clippy::disallowed_methods, reason = "documented as blocking")]
fn uids_in(dir: &Path) -> io::Result<Vec<String>> {
    let entries = match dir.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut uids = Vec::new();
    for entry in entries {
        if let Some(name) = entry?.file_name().to_str()
            && let Some(uid) = name.strip_suffix(SUFFIX)
            && check_uid(uid).is_ok()
        {
            uids.push(uid.to_owned());
        }
    }
    Ok(uids)
}

/// Reads a record file. This does blocking I/O. The error names the file and how to fix it.
fn read(file: &StateFile, uid: &str) -> Result<Option<Entry>, String> {
    let unusable = |problem: &dyn std::fmt::Display| {
        printable(&format!(
            "{} {problem}, or move it away once its pod has nothing mounted or prepared; \
             until then, that pod is left untouched",
            file.path().display()
        ))
    };
    let (revision, bytes) = match file.read_with_revision(MAX_BYTES) {
        Ok(read) => read,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(unusable(&format!("cannot be read ({error}). Fix that"))),
    };

    let record = Record::parse(&bytes).map_err(|invalid| unusable(&invalid))?;
    if record.uid != uid {
        return Err(unusable(&"is the record of another pod. Rename it"));
    }
    Ok(Some(Entry {
        saved: Some(record.clone()),
        record: without_stale_republishing(record),
        revision,
    }))
}

/// Marks a republished volume as not ready if it has already been unmounted. This does blocking
/// I/O.
///
/// After an unmount on a full disk, the file may still list the volume as ready, and republishing
/// would then mount it again. The target's parent directory shows which case applies: an unmount
/// removes it, while a lost mount or a reboot does not.
#[expect(clippy::disallowed_methods, reason = "documented as blocking")]
fn without_stale_republishing(mut record: Record) -> Record {
    for volume in record.volumes.values_mut() {
        if volume.needs_republishing() && !volume.path.parent().is_some_and(Path::exists) {
            volume.ready = false;
        }
    }
    record
}

/// Writes a record file, or deletes it if the record is empty. This does blocking I/O.
fn write(file: &StateFile, record: &Record, known: Revision) -> io::Result<Revision> {
    let bytes = record.to_json()?;
    let revision = file.set_aside_if_foreign(known, &bytes)?;
    if record.is_empty() {
        return file.remove().map(|()| Revision::Missing);
    }
    match file.replace(revision, |mut new| new.write_all(&bytes)) {
        Ok(revision) => file.sync_dir().map(|()| revision),
        Err(WriteError::Io(error)) => Err(error),
        Err(WriteError::Changed) => Err(io::Error::other("another program keeps changing it")),
    }
}
