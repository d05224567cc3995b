//! Implements the record store's [`Format`] trait for volume records.

use std::error::Error;
use std::path::PathBuf;

use nodeplug_util::records::{FileKind, Format, InvalidRecordError, RecordStore};
use nodeplug_wire::names::check_driver_name;

use super::machine::{UnsavedChanges, Volume};
use super::{layout, record};

/// The directory that contains one record for each volume.
pub(super) type Records = RecordStore<VolumeFormat>;

#[derive(Debug)]
pub(super) struct VolumeFormat {
    boot_id: String,
}

/// Opens the directory of records. This does blocking I/O.
#[expect(clippy::disallowed_methods, reason = "documented as blocking")]
pub(super) fn open(dir: PathBuf) -> Records {
    // Without a boot ID, a reboot is detected only through the missing mounts.
    let boot_id = nodeplug_util::procfs::boot_id();
    Records::open(dir, VolumeFormat { boot_id })
}

impl Format for VolumeFormat {
    type Record = Volume;

    const SUBJECT: &'static str = "volume";
    const FILE_KIND: FileKind = FileKind {
        // A record is about a kilobyte, plus about 200 bytes for each additional owner.
        max_bytes: 16 << 20,
        removal_condition: "its volume is not mounted",
        effect_while_unusable: "that volume is left untouched",
    };

    fn is_valid_name(name: &str) -> bool {
        layout::is_valid_name(name)
    }

    fn name(volume: &Volume) -> &str {
        &volume.name
    }

    fn parse(&self, bytes: &[u8]) -> Result<Volume, Box<dyn Error>> {
        let volume = record::decode(bytes, &self.boot_id)?;
        check_driver_name(&volume.driver)
            .map_err(|_| InvalidRecordError::content("its driver's name is not valid"))?;
        Ok(volume)
    }

    fn to_json(&self, volume: &Volume) -> serde_json::Result<Vec<u8>> {
        record::encode(volume, &self.boot_id)
    }

    fn is_obsolete(volume: &Volume) -> bool {
        volume.is_removed()
    }

    /// A save that only adds the results of calls may be lost in a power failure without harm,
    /// because the previous record already says that those calls may have happened.
    fn may_skip_dir_sync(volume: &Volume) -> bool {
        volume.unsaved == UnsavedChanges::Results
    }
}
