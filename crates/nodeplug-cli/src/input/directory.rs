//! Finds the manifest files in a directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nodeplug_util::text::printable;

use super::file::is_stdin;
use crate::terminal::exit::InconclusiveError;
use crate::terminal::output;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Returns the file that an argument names or, for a directory, the manifest files below it in name
/// order. Skipped files are reported on standard error.
pub(crate) fn manifest_files(argument: &Path) -> Vec<anyhow::Result<PathBuf>> {
    if is_stdin(argument) || !argument.is_dir() {
        return vec![Ok(argument.to_owned())];
    }
    let mut files = Vec::new();
    add_files_in(argument, &mut files);
    if files.is_empty() {
        files.push(Err(InconclusiveError(
            "it has no .yaml, .yml or .json file".into(),
        )
        .into()));
    }
    files
}

pub(crate) fn has_manifest_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
}

fn add_files_in(dir: &Path, files: &mut Vec<anyhow::Result<PathBuf>>) {
    let entries =
        fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match entries
        .with_context(|| InconclusiveError(format!("cannot list {}", dir.display())))
    {
        Ok(paths) => paths,
        Err(error) => return files.push(Err(error)),
    };
    paths.sort();

    for path in paths {
        let is_hidden = path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));

        // Do not descend into a symlink, which could form a cycle, or into a hidden directory such
        // as `.git`, which contains no manifests.
        if path.is_dir() && !path.is_symlink() && !is_hidden {
            add_files_in(&path, files);
        } else if has_manifest_extension(&path) && path.is_file() {
            files.push(Ok(path));
        } else {
            output::print_to_stderr(&printable(&format!(
                "skipped {}; pass it as an argument to read it",
                path.display()
            )));
        }
    }
}
