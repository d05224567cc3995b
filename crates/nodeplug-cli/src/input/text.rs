//! Reads a text file that may have been written by any operating system's editor or shell.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::file::{is_stdin, open};

/// The size is limited because the whole file is held in memory.
const MAX_BYTES: u64 = 256 << 20;
const TOO_LARGE: &str = "it is over 256 MiB; split it";

/// Reads a UTF-8 or UTF-16 file. The returned text has no byte order mark, and uses `\n` line
/// endings.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = read_bytes(path)?;

    if let Some(tool) = unpacker_of(&bytes) {
        bail!("it is an archive; unpack it with {tool}, and pass the extracted files");
    }

    let (encoding, mark_length) = Encoding::for_bom(&bytes).unwrap_or((guess_encoding(&bytes), 0));
    let decoded = encoding
        .decode_without_bom_handling_and_without_replacement(&bytes[mark_length..])
        .context("it is neither UTF-8 nor UTF-16; save it as UTF-8")?;

    // Each step frees the previous copy, since the text may be large.
    let mut text = decoded.into_owned();
    drop(bytes);
    // Concatenated files may each still have their own byte order mark.
    for other_line_end in ["\r\n", "\r", "\n\u{feff}"] {
        if text.contains(other_line_end) {
            text = text.replace(other_line_end, "\n");
        }
    }
    Ok(text)
}

/// Returns the tool that unpacks these bytes, if they start with an archive signature.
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
    // An oversized regular file is rejected without being read. The size of a pipe or a device is
    // known only after reading.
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

/// Guesses the encoding of a file without a byte order mark. A manifest starts with an ASCII
/// character, and in UTF-16 one of that character's two bytes is zero.
fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ => UTF_8,
    }
}
