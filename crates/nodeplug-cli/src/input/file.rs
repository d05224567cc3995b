//! Opens a file argument, where `-` means standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::Context;

use crate::terminal::exit::InconclusiveError;

pub(super) fn is_stdin(path: &Path) -> bool {
    path == "-"
}

/// Returns the name of the file for use in messages.
pub(crate) fn display_name(path: &Path) -> String {
    if is_stdin(path) {
        return "standard input".into();
    }
    path.display().to_string()
}

/// Opens the file, or returns an [`InconclusiveError`]. The caller adds the file's name to the
/// error.
pub(crate) fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if is_stdin(path) {
        return Ok(Box::new(io::stdin()));
    }
    let file = open_file(path).with_context(|| InconclusiveError("cannot read it".into()))?;
    Ok(Box::new(file))
}

fn open_file(path: &Path) -> io::Result<File> {
    // The kernel allows opening a directory for reading, and fails only on the first read.
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    File::open(path)
}
