//! The host's own copies of its allocations, beside the allocation file. All of this blocks on the
//! disk.
//!
//! Each copy gets a new name, `FILE.held-NUMBER`, so that restoring a backup of the whole directory
//! cannot overwrite a later copy. Earlier releases wrote `FILE.held`, which counts as the oldest.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nodeplug_wire::disk;
use nodeplug_wire::text::printable;

use super::allocation_file::AllocationFile;
use crate::runtime::may_log;

/// Later copies have higher numbers.
pub(super) type Number = u128;

#[derive(Debug)]
pub(super) struct HeldFiles {
    /// `FILE.held`, which has the number 0.
    base: PathBuf,
    /// The copies that have been merged or written. No other is ever removed.
    known: BTreeSet<Number>,
}

impl HeldFiles {
    pub(super) fn beside(file: &Path) -> Self {
        Self {
            base: file.with_added_extension("held"),
            known: BTreeSet::new(),
        }
    }

    /// A shell pattern for all copies, for messages.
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
    #[expect(clippy::disallowed_methods, reason = "the ledger blocks on the disk")]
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

    /// The number for a new copy. It comes from the clock, since a backup may hold copies that
    /// were removed long ago.
    pub(super) fn next_number(&self) -> Number {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let newest = self.known.last().copied().unwrap_or_default();
        now.as_nanos().max(newest.saturating_add(1))
    }

    /// Removes the known copies. If one stayed, the next start would bring back owners that have
    /// been released since.
    pub(super) fn remove_known(&mut self) {
        for number in std::mem::take(&mut self.known) {
            let file = self.file(number);
            // The changes are on disk, so their callers are not to hear of a failure.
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

    /// No later write reuses the name of a temporary file that a killed writer has left.
    #[expect(clippy::disallowed_methods, reason = "the ledger blocks on the disk")]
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
