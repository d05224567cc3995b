//! A file argument, in which `-` stands for standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::Context;

use crate::terminal::exit::CouldNotLook;

pub(super) fn is_stdin(path: &Path) -> bool {
    path == "-"
}

/// What messages call the file.
pub(crate) fn name_of(path: &Path) -> String {
    if is_stdin(path) {
        return "standard input".into();
    }
    path.display().to_string()
}

/// Opens the file, or fails with [`CouldNotLook`]. The caller adds its name to an error.
pub(crate) fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if is_stdin(path) {
        return Ok(Box::new(io::stdin()));
    }
    let file = open_file(path).with_context(|| CouldNotLook("cannot read it".into()))?;
    Ok(Box::new(file))
}

fn open_file(path: &Path) -> io::Result<File> {
    // The kernel opens a directory for reading, and fails only at the first read.
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    File::open(path)
}
