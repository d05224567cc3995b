//! The files that users give to a command.

pub(crate) mod manifests;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::Context;

use crate::terminal::exit::CouldNotLook;

/// Opens a file, or standard input for `-`.
pub(crate) fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    let file = if path.is_dir() {
        Err(io::ErrorKind::IsADirectory.into())
    } else {
        File::open(path)
    };
    Ok(Box::new(file.with_context(|| {
        CouldNotLook(format!("cannot read {}", path.display()))
    })?))
}
