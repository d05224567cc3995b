//! Reads a text file that may have been written by any operating system's editor or shell.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use nodeplug_util::text::decode;

use super::file::{is_stdin, open};

/// The size is limited because the whole file is held in memory.
const MAX_BYTES: u64 = 256 << 20;
const TOO_LARGE: &str = "it is over 256 MiB; split it";

/// Reads a file in UTF-8, or in UTF-16 with a byte order mark. The returned text has no byte order
/// mark, and uses `\n` line endings.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    into_text(read_bytes(path, MAX_BYTES, TOO_LARGE)?)
}

/// Like [`read_text`], for the content of a file that has already been read.
pub(crate) fn into_text(bytes: Vec<u8>) -> anyhow::Result<String> {
    let mut text = decode(&bytes)
        .context("it is not UTF-8 text; save it as UTF-8, or unpack it if it is an archive")?
        .into_owned();
    // Each step frees the previous copy, since the text may be large.
    drop(bytes);
    // Concatenated files may each still have their own byte order mark.
    for other_line_end in ["\r\n", "\r", "\n\u{feff}"] {
        if text.contains(other_line_end) {
            text = text.replace(other_line_end, "\n");
        }
    }
    Ok(text)
}

/// Like [`read_text`], for a file of settings, which is refused if it is over 1 MiB.
pub(crate) fn read_small_text(path: &Path) -> anyhow::Result<String> {
    into_text(read_bytes(
        path,
        1 << 20,
        "it is over 1 MiB; check that it is the right file",
    )?)
}

fn read_bytes(path: &Path, max_bytes: u64, too_large: &'static str) -> anyhow::Result<Vec<u8>> {
    // An oversized regular file is rejected without being read. The size of a pipe or a device is
    // known only after reading.
    if !is_stdin(path)
        && let Ok(metadata) = path.metadata()
    {
        ensure!(metadata.len() <= max_bytes, too_large);
    }

    let mut bytes = Vec::new();
    open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, too_large);
    bytes.shrink_to_fit();
    Ok(bytes)
}
