//! Text from a file that any system's editor or shell may have written.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::file::{is_stdin, open};

/// The whole file is held in memory.
const MAX_BYTES: u64 = 256 << 20;
const TOO_LARGE: &str = "it is over 256 MiB; split it";

/// Reads UTF-8 or UTF-16, and gives text that has no byte order mark and ends its lines with `\n`.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = read_bytes(path)?;

    if let Some(tool) = unpacker_of(&bytes) {
        bail!("it is an archive; unpack it with {tool}, and give what comes out");
    }

    let (encoding, mark_length) = Encoding::for_bom(&bytes).unwrap_or((guess_encoding(&bytes), 0));
    let decoded = encoding
        .decode_without_bom_handling_and_without_replacement(&bytes[mark_length..])
        .context("it is neither UTF-8 nor UTF-16; save it as UTF-8")?;

    // Each step frees the copy before it, since the text may be large.
    let mut text = decoded.into_owned();
    drop(bytes);
    // Files that were joined keep a byte order mark each.
    for other_line_end in ["\r\n", "\r", "\n\u{feff}"] {
        if text.contains(other_line_end) {
            text = text.replace(other_line_end, "\n");
        }
    }
    Ok(text)
}

/// The tool for the archive that starts with these bytes, if one does.
fn unpacker_of(bytes: &[u8]) -> Option<&'static str> {
    let signatures: [(usize, &[u8], &str); 6] = [
        (0, b"\x1f\x8b", "tar or gunzip"),
        (0, b"PK\x03\x04", "unzip"),
        (0, b"\xfd7zXZ\0", "tar or unxz"),
        (0, b"\x28\xb5\x2f\xfd", "tar or unzstd"),
        (4, b"1AY&SY", "tar or bunzip2"),
        (256, b"\0ustar", "tar"),
    ];
    let has = |offset, signature| {
        bytes
            .get(offset..)
            .is_some_and(|rest: &[u8]| rest.starts_with(signature))
    };
    let found = signatures
        .into_iter()
        .find(|&(offset, signature, _)| has(offset, signature));
    found.map(|(_, _, tool)| tool)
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
    bytes.shrink_to_fit();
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
