//! *Held files*: the host's own copies of its allocations, stored next to the allocation file.
//! These functions do blocking I/O.
//!
//! Each copy gets a new name, `FILE.held-NUMBER`, so that restoring a backup of the whole directory
//! cannot overwrite a later copy. Earlier releases wrote `FILE.held`, which counts as the oldest.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nodeplug_util::disk;
use nodeplug_util::text::printable;

use super::allocation_file::AllocationFile;
use crate::runtime::may_log;

/// Later copies have higher numbers.
pub(super) type Number = u128;

#[derive(Debug)]
pub(super) struct HeldFiles {
    /// `FILE.held`, which has the number 0.
    base: PathBuf,
    /// The copies that this host has merged or written. Only these are ever removed.
    known: BTreeSet<Number>,
}

impl HeldFiles {
    pub(super) fn beside(file: &Path) -> Self {
        Self {
            base: file.with_added_extension("held"),
            known: BTreeSet::new(),
        }
    }

    /// Returns a shell glob that matches all copies, for use in messages.
    pub(super) fn pattern(&self) -> String {
        format!("{}*", self.base.display())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub(super) fn file(&self, number: Number) -> AllocationFile {
        let mut path = self.base.clone().into_os_string();
        if number > 0 {
            path.push(format!("-{number}"));
        }
        AllocationFile::new(path.into())
    }

    /// Lists the directory, and returns the copies that are not known yet, newest first.
    #[expect(
        clippy::disallowed_methods,
        reason = "the ledger runs on a blocking thread"
    )]
    pub(super) fn find_new(&mut self) -> io::Result<Vec<Number>> {
        let mut present = BTreeSet::new();
        match self.dir().read_dir() {
            Ok(entries) => {
                for entry in entries {
                    present.extend(self.number_of(&entry?.file_name().to_string_lossy()));
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        self.known.retain(|number| present.contains(number));
        present.retain(|number| !self.known.contains(number));
        Ok(present.into_iter().rev().collect())
    }

    pub(super) fn mark_known(&mut self, number: Number) {
        self.known.insert(number);
    }

    /// Returns the number for a new copy. It is taken from the clock so that numbers are not
    /// reused, because a backup may contain copies that were removed long ago.
    pub(super) fn next_number(&self) -> Number {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let newest = self.known.last().copied().unwrap_or_default();
        now.as_nanos().max(newest.saturating_add(1))
    }

    /// Removes the known copies. If a copy remained, the next start would restore the allocations
    /// of owners that have been released since it was written.
    pub(super) fn remove_known(&mut self) {
        for number in std::mem::take(&mut self.known) {
            let file = self.file(number);
            // The changes are already on disk, so this failure must not fail their requests.
            if let Err(error) = file.remove() {
                self.known.insert(number);
                if may_log("the allocation file") {
                    let path = printable(&file.path().to_string_lossy());
                    tracing::warn!(
                        "cannot remove {path}: {error}; remove it before the next start"
                    );
                }
            }
        }
    }

    /// Removes the temporary files that a killed process has left behind. Each copy has a new name,
    /// so no later write would overwrite those temporary files.
    #[expect(
        clippy::disallowed_methods,
        reason = "the ledger runs on a blocking thread"
    )]
    pub(super) fn remove_stale_temporaries(&self) {
        disk::remove_stale_temporaries(self.dir(), |name| self.number_of(name).is_some());
    }

    fn dir(&self) -> &Path {
        self.base.parent().unwrap_or(Path::new("/"))
    }

    fn number_of(&self, name: &str) -> Option<Number> {
        let suffix = name.strip_prefix(&*self.base.file_name()?.to_string_lossy())?;
        if suffix.is_empty() {
            return Some(0);
        }
        let digits = suffix.strip_prefix('-')?;
        digits
            .parse()
            .ok()
            .filter(|_| !digits.starts_with(['0', '+']))
    }
}
