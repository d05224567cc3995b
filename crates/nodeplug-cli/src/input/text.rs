//! Text from a file that any system's editor or shell may have written.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::file::{is_stdin, open};

/// The whole file is held in memory.
const MAX_BYTES: u64 = 256 << 20;
const TOO_LARGE: &str = "it is over 256 MiB; split it";

/// Reads UTF-8 or UTF-16, and gives text that has no byte order mark and ends its lines with `\n`.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = read_bytes(path)?;

    let (encoding, content) = match Encoding::for_bom(&bytes) {
        Some((encoding, mark_length)) => (encoding, &bytes[mark_length..]),
        None => (guess_encoding(&bytes), &bytes[..]),
    };
    let text = encoding
        .decode_without_bom_handling_and_without_replacement(content)
        .context("it is neither UTF-8 nor UTF-16; save it as UTF-8")?;

    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // Files that were joined keep a byte order mark each.
    Ok(text.replace("\n\u{feff}", "\n"))
}

fn read_bytes(path: &Path) -> anyhow::Result<Vec<u8>> {
    // A regular file is refused unread. The size of a pipe or a device shows only by reading.
    if !is_stdin(path)
        && let Ok(metadata) = path.metadata()
    {
        ensure!(metadata.len() <= MAX_BYTES, TOO_LARGE);
    }

    let mut bytes = Vec::new();
    open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, TOO_LARGE);
    Ok(bytes)
}

/// A manifest starts with an ASCII character, one of whose two bytes is zero in UTF-16.
fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ => UTF_8,
    }
}
