//! A directory that contains one file for each record.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::error::Error;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;

use super::file::{FileKind, RecordFile, UnusableError};
use super::watcher::DirectoryWatcher;
use crate::disk::{self, Revision};
use crate::text::printable;
use crate::{DirectoryChanges, lock};

const SUFFIX: &str = ".json";
/// The maximum number of concurrent file system calls. All records are in one directory, so if this
/// many calls hang, further calls would hang too.
const MAX_THREADS: usize = 64;
/// How often to poll while the directory cannot be watched.
const POLL_PERIOD: Duration = Duration::from_secs(5);

/// Describes one kind of record to a [`RecordStore`]. The methods may do blocking I/O, except for
/// [`is_valid_name`](Self::is_valid_name) and [`name`](Self::name).
pub trait Format: Send + Sync + 'static {
    /// A record as it is kept in memory.
    type Record: Send + 'static;

    /// What a record describes, such as "volume". This is used in messages.
    const SUBJECT: &'static str;
    /// The size limit of the files, and the advice for an unusable file.
    const FILE_KIND: FileKind;

    /// Returns whether a record can have this name. Files with other names are ignored.
    fn is_valid_name(name: &str) -> bool;

    /// Returns the name of a record, which determines the name of its file.
    fn name(record: &Self::Record) -> &str;

    /// Parses a file. The error's message must continue a sentence that starts with the file's
    /// path, as the messages of [`InvalidRecordError`](super::InvalidRecordError) do.
    fn parse(&self, bytes: &[u8]) -> Result<Self::Record, Box<dyn Error>>;

    /// Returns the content of a record's file.
    fn to_json(&self, record: &Self::Record) -> serde_json::Result<Vec<u8>>;

    /// Returns whether the record is no longer needed. Saving an obsolete record deletes its file.
    fn is_obsolete(record: &Self::Record) -> bool;

    /// Returns whether a power failure after this save may leave the previous content in the file.
    /// Such a save is faster, because it does not sync the directory.
    fn may_skip_dir_sync(_record: &Self::Record) -> bool {
        false
    }
}

/// A record could not be written or deleted.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {error}", path.display())]
pub struct SaveError {
    path: PathBuf,
    error: io::Error,
}

/// Loads, saves and watches the records in one directory, and tracks the files that are unusable.
///
/// The caller keeps the records in memory, together with the [`Revision`] of each file. It must
/// hold a lock on a record's name while it loads or saves that record.
#[derive(Debug)]
pub struct RecordStore<F> {
    directory: Arc<Directory<F>>,
    thread_permits: Arc<Semaphore>,
    problems: Mutex<Problems>,
}

#[derive(Debug, Default)]
struct Problems {
    /// The message for each record that cannot be loaded, keyed by the record's name.
    load_errors: BTreeMap<String, String>,
    /// The error from the last listing of the directory, if that failed.
    listing_error: Option<String>,
}

/// The result of reading one file, which is `None` if the file does not exist.
type ReadResult<R> = Result<Option<(R, Revision)>, UnusableError>;

impl<F: Format> RecordStore<F> {
    /// Opens the store, and removes the temporary files of interrupted writes. This does blocking
    /// I/O.
    #[expect(clippy::disallowed_methods, reason = "documented as blocking")]
    pub fn open(dir: PathBuf, format: F) -> Self {
        disk::remove_stale_temporaries(&dir, |file| {
            parse_record_name::<F>(file.as_ref()).is_some()
        });
        Self {
            directory: Arc::new(Directory { path: dir, format }),
            thread_permits: Arc::new(Semaphore::new(MAX_THREADS)),
            problems: Mutex::default(),
        }
    }

    /// Passes each usable record to `adopt`, as [`load`](Self::load) does. This does blocking I/O.
    pub fn load_all(&self, mut adopt: impl FnMut(F::Record, Revision) -> Result<(), String>) {
        let names = self.handle_listing(self.directory.list());
        for name in names.unwrap_or_default() {
            // An unusable record is reported in the warnings.
            let _ = self.handle_read(&name, self.directory.read(&name), &mut adopt);
        }
    }

    /// Reads a record that is not in memory, and passes it to `adopt` if its file exists. `adopt`
    /// can reject the record by returning a reason. Dropping the future has no effect.
    ///
    /// # Errors
    ///
    /// Returns an error if the file is unusable or was rejected. The error stays in the
    /// [`warnings`](Self::warnings) until a later load of the same name succeeds.
    pub async fn load(
        &self,
        name: &str,
        adopt: impl FnOnce(F::Record, Revision) -> Result<(), String>,
    ) -> Result<(), UnusableError> {
        let owned = name.to_owned();
        let found = self.run_on_thread(move |directory| directory.read(&owned));
        let unreadable = |error| Err(self.directory.file(name).unreadable_error(&error));
        self.handle_read(name, found.await.unwrap_or_else(unreadable), adopt)
    }

    /// Writes a record, or deletes its file if the record [is obsolete](Format::is_obsolete).
    /// Returns the new revision. The write continues if the future is dropped.
    ///
    /// The record in memory takes precedence over the file. If somebody else has changed the file
    /// since the `known` revision, that file is first renamed with a `found-…` extension.
    ///
    /// # Errors
    ///
    /// Returns an error if the disk fails or is full. A deletion needs no free space.
    pub async fn save(&self, record: F::Record, known: Revision) -> Result<Revision, SaveError> {
        let file = self.directory.file(F::name(&record));
        let path = file.path().to_owned();
        let saved = self.run_on_thread(move |directory| directory.save(&file, &record, known));
        let saved = saved.await.flatten();
        saved.map_err(|error| SaveError { path, error })
    }

    /// Returns whether a record's file is still at the `known` revision.
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub async fn is_unchanged(&self, name: &str, known: Revision) -> bool {
        let file = self.directory.file(name);
        let revision = self.run_on_thread(move |_| file.state_file().revision());
        revision.await.flatten().ok() == Some(known)
    }

    /// Creates the directory if it is missing, and returns the names of the records in it.
    ///
    /// # Errors
    ///
    /// Returns an error if the directory cannot be created or listed. The error stays in the
    /// [`warnings`](Self::warnings) until a later listing succeeds.
    pub async fn list(&self) -> Result<Vec<String>, UnusableError> {
        self.handle_listing(self.run_on_thread(Directory::list).await.flatten())
    }

    /// Calls `check` for every record at the start, and again whenever the record's file may have
    /// been created, changed or deleted. `names_in_memory` lists the records that should have a
    /// file. Dropping the future drops the running checks.
    pub async fn watch<C: Future<Output = ()>>(
        &self,
        names_in_memory: impl Fn() -> Vec<String>,
        check: impl Fn(String) -> C,
    ) -> Infallible {
        let mut watcher = DirectoryWatcher::new(self.directory.path.clone(), POLL_PERIOD);
        // A check may wait for its record's lock, and must not delay the other checks.
        let mut checks = FuturesUnordered::new();
        let mut initial_change = Some(DirectoryChanges::Anything);
        loop {
            let mut next_names = pin!(async {
                let changed = match initial_change.take() {
                    Some(changed) => changed,
                    None => watcher.changed().await,
                };
                let mut names = BTreeSet::new();
                match changed {
                    DirectoryChanges::Files(files) => {
                        names.extend(files.iter().filter_map(|file| parse_record_name::<F>(file)));
                    }
                    DirectoryChanges::Anything => {
                        // Only an existing directory can be watched, and `list` creates the
                        // directory if it is missing. The second `list` finds the changes that were
                        // made before the watch was added.
                        let _ = self.list().await;
                        watcher.watch().await;
                        names.extend(self.list().await.unwrap_or_default());
                        names.extend(names_in_memory());
                        names.extend(self.load_errors().into_keys());
                    }
                }
                names
            });

            // Keep polling the checks during a listing. The listing needs a thread permit, and the
            // checks may hold all the permits.
            let names = loop {
                tokio::select! {
                    names = &mut next_names => break names,
                    Some(()) = checks.next() => {}
                }
            };
            for name in names {
                checks.push(check(name));
            }
        }
    }

    /// Returns the message for each record that cannot be loaded, keyed by the record's name.
    pub fn load_errors(&self) -> BTreeMap<String, String> {
        lock(&self.problems).load_errors.clone()
    }

    /// Returns the error message for one record, if that record cannot be loaded.
    pub fn load_error(&self, name: &str) -> Option<String> {
        lock(&self.problems).load_errors.get(name).cloned()
    }

    /// Returns the error from the last listing of the directory, if that failed.
    pub fn listing_error(&self) -> Option<String> {
        lock(&self.problems).listing_error.clone()
    }

    /// Returns the listing error, followed by the messages for the unusable records.
    pub fn warnings(&self) -> Vec<String> {
        let unusable = self.load_errors().into_values();
        self.listing_error().into_iter().chain(unusable).collect()
    }

    /// Runs `work` on a blocking thread. The work continues if the future is dropped.
    async fn run_on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory<F>) -> T + Send + 'static,
    ) -> io::Result<T> {
        let permit = self.thread_permits.clone().acquire_owned().await;
        let directory = self.directory.clone();
        disk::spawn(move || {
            let _permit = permit;
            work(&directory)
        })
        .await
    }

    fn handle_listing(&self, names: io::Result<Vec<String>>) -> Result<Vec<String>, UnusableError> {
        let names = names.map_err(|error| {
            let (subject, dir) = (F::SUBJECT, self.directory.path.display());
            printable(&format!("cannot list the {subject}s in {dir}: {error}"))
        });
        lock(&self.problems).listing_error = names.as_ref().err().cloned();
        names.map_err(UnusableError)
    }

    /// Passes a record that has been read to `adopt`, or remembers why the record is unusable.
    fn handle_read(
        &self,
        name: &str,
        found: ReadResult<F::Record>,
        adopt: impl FnOnce(F::Record, Revision) -> Result<(), String>,
    ) -> Result<(), UnusableError> {
        let result = match found {
            Ok(None) => Ok(()),
            Ok(Some((record, revision))) => adopt(record, revision).map_err(|reason| {
                let file = self.directory.file(name);
                let path = file.path().display();
                UnusableError(printable(&format!("{path} is ignored, because {reason}")))
            }),
            Err(unusable) => Err(unusable),
        };

        let unusable = &mut lock(&self.problems).load_errors;
        let earlier = unusable.remove(name);
        if let Err(UnusableError(message)) = &result {
            if earlier.as_ref() != Some(message) {
                tracing::warn!("{message}");
            }
            unusable.insert(name.to_owned(), message.clone());
        }
        result
    }
}

/// The part of the store that does blocking I/O.
#[derive(Debug)]
struct Directory<F> {
    path: PathBuf,
    format: F,
}

impl<F: Format> Directory<F> {
    fn file(&self, name: &str) -> RecordFile {
        RecordFile::new(self.path.join(format!("{name}{SUFFIX}")), F::FILE_KIND)
    }

    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    fn list(&self) -> io::Result<Vec<String>> {
        disk::create_dir_all(&self.path)?;
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            names.extend(parse_record_name::<F>(&entry?.file_name()));
        }
        Ok(names)
    }

    fn read(&self, name: &str) -> ReadResult<F::Record> {
        let file = self.file(name);
        match file.read(|bytes| self.format.parse(bytes))? {
            Some((record, _)) if F::name(&record) != name => {
                let subject = F::SUBJECT;
                Err(file.unusable_error(format!("is the record of another {subject}. Rename it")))
            }
            found => Ok(found),
        }
    }

    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    fn save(&self, file: &RecordFile, record: &F::Record, known: Revision) -> io::Result<Revision> {
        let content = self.format.to_json(record)?;
        if F::is_obsolete(record) {
            file.state_file().set_aside_if_foreign(known, &content)?;
            file.state_file().remove()?;
            return Ok(Revision::Missing);
        }

        let revision = file.overwrite(known, &content)?;
        if !F::may_skip_dir_sync(record) {
            file.state_file().sync_dir()?;
        }
        Ok(revision)
    }
}

/// Returns the name of the record that is stored in a file with this name.
fn parse_record_name<F: Format>(file: &OsStr) -> Option<String> {
    let name = file.to_str()?.strip_suffix(SUFFIX)?;
    F::is_valid_name(name).then(|| name.to_owned())
}
