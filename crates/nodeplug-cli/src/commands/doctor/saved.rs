//! The files of `doctor --save` and `doctor --from`.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nodeplug_ops::doctor::{self, Recording, Report};
use nodeplug_util::disk::mount_point::parent_or_self;
use nodeplug_util::text::with_causes;
use tempfile::NamedTempFile;

use crate::input;
use crate::terminal::exit::InconclusiveError;

/// A file that gets its name once the examination has succeeded. Only its owner may read it.
pub(super) struct SaveFile {
    path: PathBuf,
    temporary: NamedTempFile,
    recording: Recording,
}

impl SaveFile {
    /// Fails before the examination starts if the file cannot be written, or would replace a file
    /// that `--save` has not written.
    pub(super) fn prepare(path: &Path) -> anyhow::Result<Self> {
        let error =
            |reason: &str| InconclusiveError(format!("cannot write {}: {reason}", path.display()));
        if path == "-" || !may_replace(path) {
            return Err(error("it is not a file from an earlier --save; choose a new file").into());
        }
        let temporary = NamedTempFile::new_in(parent_or_self(path))
            .map_err(|cause| error(&cause.kind().to_string()))?;
        Ok(Self {
            path: path.to_owned(),
            temporary,
            recording: Recording::default(),
        })
    }

    pub(super) fn recording(&self) -> Recording {
        self.recording.clone()
    }

    pub(super) fn write(mut self) -> anyhow::Result<()> {
        let error = || InconclusiveError(format!("cannot write {}", self.path.display()));
        self.temporary
            .write_all(self.recording.finish().as_bytes())
            .with_context(error)?;
        self.temporary.persist(&self.path).with_context(error)?;
        Ok(())
    }
}

#[expect(clippy::disallowed_methods, reason = "nothing else is running yet")]
fn may_replace(path: &Path) -> bool {
    let Ok(metadata) = path.symlink_metadata() else {
        return true;
    };
    let mut start = Vec::new();
    metadata.is_file()
        && input::open(path).is_ok_and(|file| file.take(64).read_to_end(&mut start).is_ok())
        && (start.is_empty() || start.starts_with(br#"{"nodeplugDoctorFacts":"#))
}

pub(super) async fn examine(path: &Path) -> anyhow::Result<Report> {
    let error = |reason: String| {
        InconclusiveError(format!(
            "cannot use {}: {reason}",
            input::display_name(path)
        ))
    };
    let text = input::read_text(path).map_err(|cause| error(format!("{cause:#}")))?;
    let report = doctor::examine_saved(&text).await;
    Ok(report.map_err(|cause| error(with_causes(&cause)))?)
}
