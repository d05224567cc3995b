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

/// The number in a held file's name. Later copies have higher numbers.
pub(super) type HeldFileNumber = u128;

#[derive(Debug)]
pub(super) struct HeldFiles {
    /// `FILE.held`, which has the number 0.
    base_path: PathBuf,
    /// The *known* copies: those that this host has merged or written. The host never removes any
    /// other copy.
    known: BTreeSet<HeldFileNumber>,
}

impl HeldFiles {
    pub(super) fn new(allocation_file: &Path) -> Self {
        Self {
            base_path: allocation_file.with_added_extension("held"),
            known: BTreeSet::new(),
        }
    }

    /// Returns a shell glob that matches all copies, for use in messages.
    pub(super) fn glob_pattern(&self) -> String {
        format!("{}*", self.base_path.display())
    }

    pub(super) fn has_no_known_files(&self) -> bool {
        self.known.is_empty()
    }

    pub(super) fn file(&self, number: HeldFileNumber) -> AllocationFile {
        let mut path = self.base_path.clone().into_os_string();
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
    pub(super) fn find_unknown(&mut self) -> io::Result<Vec<HeldFileNumber>> {
        let mut present = BTreeSet::new();
        match self.dir().read_dir() {
            Ok(entries) => {
                for entry in entries {
                    present.extend(self.parse_number(&entry?.file_name().to_string_lossy()));
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        self.known.retain(|number| present.contains(number));
        present.retain(|number| !self.known.contains(number));
        Ok(present.into_iter().rev().collect())
    }

    pub(super) fn mark_known(&mut self, number: HeldFileNumber) {
        self.known.insert(number);
    }

    /// Returns the number for a new copy. A number must never be reused, because a backup may
    /// contain copies that were removed long ago. The number is therefore taken from the clock.
    pub(super) fn next_number(&self) -> HeldFileNumber {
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
        disk::remove_stale_temporaries(self.dir(), |name| self.parse_number(name).is_some());
    }

    fn dir(&self) -> &Path {
        self.base_path.parent().unwrap_or(Path::new("/"))
    }

    fn parse_number(&self, name: &str) -> Option<HeldFileNumber> {
        let suffix = name.strip_prefix(&*self.base_path.file_name()?.to_string_lossy())?;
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
