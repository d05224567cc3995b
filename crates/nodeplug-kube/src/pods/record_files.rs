//! Implements [`Format`] for a pod's record, so that a `RecordStore` can read and write its file.

use std::error::Error;

use nodeplug_util::records::{FileKind, Format};

use super::pod::check_uid;
use super::record::Record;

/// A pod's record, and whether its file is up to date.
#[derive(Debug, Clone)]
pub(super) struct CachedRecord {
    pub(super) record: Record,
    pub(super) is_saved: bool,
}

impl CachedRecord {
    /// Applies a change to the record, and returns whether that made a difference.
    pub(super) fn apply(&mut self, change: impl FnOnce(&mut Record)) -> bool {
        let before = self.record.clone();
        change(&mut self.record);
        let has_changed = self.record != before;
        self.is_saved &= !has_changed;
        has_changed
    }
}

#[derive(Debug)]
pub(super) struct PodFormat;

impl Format for PodFormat {
    type Record = CachedRecord;

    const SUBJECT: &'static str = "pod";
    const FILE_KIND: FileKind = FileKind {
        // Each volume takes about half a kilobyte.
        max_bytes: 16 << 20,
        removal_condition: "its pod has nothing mounted or prepared",
        effect_while_unusable: "that pod is left untouched",
    };

    fn is_valid_name(uid: &str) -> bool {
        check_uid(uid).is_ok()
    }

    fn name(content: &CachedRecord) -> &str {
        &content.record.uid
    }

    fn parse(&self, bytes: &[u8]) -> Result<CachedRecord, Box<dyn Error>> {
        let record = Record::parse(bytes)?;
        Ok(CachedRecord {
            record,
            is_saved: true,
        })
    }

    fn to_json(&self, content: &CachedRecord) -> serde_json::Result<Vec<u8>> {
        content.record.to_json()
    }

    fn is_obsolete(content: &CachedRecord) -> bool {
        content.record.is_empty()
    }
}
