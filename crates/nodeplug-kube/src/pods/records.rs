//! The records of all pods: in memory, and each in a file of its own.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::disk::{self, Revision, StateFile, WriteError};
use nodeplug_wire::text::printable;
use nodeplug_wire::{KeyedLock, lock};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::error::Error;
use super::pod::{Pod, check_uid};
use super::record::Record;

const SUFFIX: &str = ".json";
/// A volume takes half a kilobyte.
const MAX_BYTES: u64 = 16 << 20;
const SAVE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// The futures that change a record must be run to completion.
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

/// Each map is by the pod's UID.
#[derive(Debug, Default)]
struct Table {
    entries: BTreeMap<String, Entry>,
    /// Why some files cannot be used.
    unusable: BTreeMap<String, String>,
    /// Why some files are older than their records in memory.
    outdated: BTreeMap<String, String>,
    /// Why the directory cannot be listed.
    unlisted: Option<String>,
}

#[derive(Debug, Clone)]
struct Entry {
    record: Record,
    /// What the file holds.
    saved: Option<Record>,
    revision: Revision,
}

impl Records {
    /// Reads every record, and so blocks on the disk.
    pub(super) fn open(dir: PathBuf) -> Self {
        remove_stale_temporaries(&dir);
        let mut table = Table::default();
        match uids_in(&dir) {
            Ok(uids) => {
                for uid in uids {
                    table.take_in(&uid, read(&file_of(&dir, &uid), &uid));
                }
            }
            Err(error) => {
                let dir = dir.display();
                table.unlisted = Some(printable(&format!(
                    "cannot list the pods in {dir}: {error}; mend that, and restart"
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

    /// Shows every record to `look`, which must not wait.
    pub(super) fn for_each(&self, mut look: impl FnMut(&Record)) {
        for entry in lock(&self.table).entries.values() {
            look(&entry.record);
        }
    }

    /// Whether a record meets a condition.
    pub(super) fn any(&self, condition: impl Fn(&Record) -> bool) -> bool {
        let table = lock(&self.table);
        table.entries.values().any(|entry| condition(&entry.record))
    }

    /// Wakes after each change of a record.
    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let table = lock(&self.table);
        let warnings = table.unlisted.iter().chain(table.unusable.values());
        warnings.chain(table.outdated.values()).cloned().collect()
    }

    /// Takes in a file that has been mended or restored, and fails while it cannot be used.
    pub(super) async fn check(&self, uid: &str) -> Result<(), Error> {
        let _file_lock = self.file_locks.lock(uid.to_owned()).await;
        if lock(&self.table).entries.contains_key(uid) {
            return Ok(());
        }

        let (file, owned) = (file_of(&self.dir, uid), uid.to_owned());
        let found = disk::spawn(move || read(&file, &owned)).await;
        let mut table = lock(&self.table);
        table.take_in(uid, found.map_err(Error::retryable)?);
        self.changes.send_replace(());
        match table.unusable.get(uid) {
            Some(problem) => Err(Error::retryable(problem)),
            None => Ok(()),
        }
    }

    /// Fails while any record cannot be used. Its pod may share what another is about to give up.
    pub(super) async fn check_all(&self) -> Result<(), Error> {
        if let Some(problem) = &lock(&self.table).unlisted {
            return Err(Error::retryable(problem));
        }
        for uid in self.unusable_uids() {
            let result = self.check(&uid).await;
            result.map_err(|error| error.about("another pod may share it"))?;
        }
        Ok(())
    }

    pub(super) fn unusable_uids(&self) -> Vec<String> {
        lock(&self.table).unusable.keys().cloned().collect()
    }

    /// Changes a pod's record, which is made if there is none, and saves it.
    pub(super) async fn add(
        &self,
        pod: &Pod,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        let blank = Record::new(pod.uid(), pod.namespace(), pod.name());
        let name_and_change = |record: &mut Record| {
            // `add_for_teardown` may have created it with no name.
            record.namespace = pod.namespace().to_owned();
            record.name = pod.name().to_owned();
            change(record);
        };
        self.insert_and_change(blank, name_and_change);
        self.save(pod.uid()).await
    }

    /// Like [`edit_for_teardown`](Self::edit_for_teardown), but creates the record if it is lost.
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

    /// Like [`edit`](Self::edit), but a failed write is retried in the background and is no error.
    ///
    /// A teardown must work on a full disk. Its changes only remove things, so a file that lacks
    /// them lists too much, and at worst the teardown is repeated after a crash.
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

    /// Writes the records that a teardown could not write.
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
                // After another failure the record is still listed as outdated.
                let _ = self.save(&uid).await;
            }
        }
    }

    /// Changes a pod's record, if there is one, and saves it. An empty one is removed.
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

    /// The changes that are made during one write share the next.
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
    fn take_in(&mut self, uid: &str, found: Result<Option<Entry>, String>) {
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

#[expect(clippy::disallowed_methods, reason = "its caller says that it blocks")]
fn remove_stale_temporaries(dir: &Path) {
    disk::remove_stale_temporaries(dir, |name| name.ends_with(SUFFIX));
}

#[expect(clippy::disallowed_methods, reason = "its caller says that it blocks")]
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

/// This blocks on the disk. The error names the file, and says what to do.
fn read(file: &StateFile, uid: &str) -> Result<Option<Entry>, String> {
    let unusable = |problem: &dyn std::fmt::Display| {
        printable(&format!(
            "{} {problem}, or move it away once its pod has nothing mounted or prepared; \
             until then, that pod is left as it is",
            file.path().display()
        ))
    };
    let (revision, bytes) = match file.read_with_revision(MAX_BYTES) {
        Ok(read) => read,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(unusable(&format!("cannot be read ({error}). Mend that"))),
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

/// After an unmount on a full disk, the file may still say that a volume is ready. Republishing
/// would mount it again. An unmount removes the directory that holds the target, which a lost mount
/// or a reboot does not. This blocks on the disk.
#[expect(clippy::disallowed_methods, reason = "its caller says that it blocks")]
fn without_stale_republishing(mut record: Record) -> Record {
    for volume in record.volumes.values_mut() {
        if volume.needs_republishing() && !volume.path.parent().is_some_and(Path::exists) {
            volume.ready = false;
        }
    }
    record
}

/// This blocks on the disk.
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
