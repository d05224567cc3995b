//! Connects the format of a pod's record to the record store.

use std::error::Error;

use nodeplug_util::records::{FileKind, Format};

use super::pod::check_uid;
use super::record::Record;

/// A pod's record, and whether its file is up to date.
#[derive(Debug, Clone)]
pub(super) struct Content {
    pub(super) record: Record,
    pub(super) is_saved: bool,
}

impl Content {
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
    type Record = Content;

    const SUBJECT: &'static str = "pod";
    const FILE_KIND: FileKind = FileKind {
        // Each volume takes about half a kilobyte.
        max_bytes: 16 << 20,
        removable_once: "its pod has nothing mounted or prepared",
        meanwhile: "that pod is left untouched",
    };

    fn is_valid_name(uid: &str) -> bool {
        check_uid(uid).is_ok()
    }

    fn name(content: &Content) -> &str {
        &content.record.uid
    }

    fn parse(&self, bytes: &[u8]) -> Result<Content, Box<dyn Error>> {
        let record = Record::parse(bytes)?;
        Ok(Content {
            record,
            is_saved: true,
        })
    }

    fn to_json(&self, content: &Content) -> serde_json::Result<Vec<u8>> {
        content.record.to_json()
    }

    fn is_obsolete(content: &Content) -> bool {
        content.record.is_empty()
    }
}
