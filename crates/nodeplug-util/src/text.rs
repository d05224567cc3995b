//! Escapes untrusted text for terminals, logs, JSON and shell commands, and decodes text files.

use std::error::Error;

/// The length at which [`printable`] truncates, so that a peer cannot fill a log with one message.
const MAX_BYTES: usize = 2048;

/// The characters that Go's JSON encoder escapes although JSON does not require it.
const ESCAPED_BY_GO: [char; 5] = ['<', '>', '&', '\u{2028}', '\u{2029}'];

/// Decodes a text file as UTF-8, unless a byte order mark says that it is UTF-16. The mark is
/// removed. Returns `None` for any other encoding, and for binary data.
#[cfg(feature = "decode")]
pub fn decode(bytes: &[u8]) -> Option<std::borrow::Cow<'_, str>> {
    use encoding_rs::{Encoding, UTF_8};

    let (encoding, bom_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[bom_length..]);
    // A tar file, or UTF-16 with no byte order mark, can also be valid UTF-8. Both contain NUL
    // bytes, which no text file does, so reject any text with a NUL byte.
    text.filter(|text| !text.contains('\0'))
}

/// Escapes control characters and bidirectional formatting characters, and truncates the result to
/// about 2 KiB.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len().min(MAX_BYTES));
    for c in text.chars() {
        if escaped.len() >= MAX_BYTES {
            escaped.push('…');
            break;
        }
        if c.is_control() || changes_layout(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Returns whether `c` is a Unicode line or paragraph separator, or changes the text direction.
fn changes_layout(c: char) -> bool {
    matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes JSON as Go's encoder does. This is for programs that compare or slice the JSON text
/// without parsing it.
pub fn escape_like_go(mut json: String) -> String {
    for c in ESCAPED_BY_GO {
        let escaped = format!("\\u{:04x}", u32::from(c));
        json = json.replace(c, &escaped);
    }
    json
}

/// Formats an error and its chain of sources as one line, escaped by [`printable`].
pub fn with_causes(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    let mut next = error.source();
    while let Some(cause) = next {
        // Some errors from other crates already include their source in their own message.
        let message = cause.to_string();
        if !line.contains(&message) {
            line.push_str(": ");
            line.push_str(&message);
        }
        next = cause.source();
    }
    printable(&line)
}

/// Quotes `text`, if necessary, so that a shell reads it as a single literal word.
pub fn shell_quote(text: impl std::fmt::Display) -> String {
    let text = text.to_string();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_others_kept() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn long_text_is_truncated() {
        let truncated = printable(&"é".repeat(1 << 20));
        assert!(truncated.len() < MAX_BYTES + 8);
        assert!(truncated.ends_with('…'));
    }
}

#[cfg(test)]
mod shell_tests {
    use std::process::Command;

    use super::shell_quote as quote;

    #[test]
    fn a_name_needs_no_quotes() {
        assert_eq!(quote("example.com/a-1=b"), "example.com/a-1=b");
    }

    #[test]
    fn quoted_text_passes_through_a_shell_unchanged() {
        for text in ["", "a b", "it's", "$(id)`id`", "a;b|c", "~", "*", "\\\"!"] {
            let script = format!("printf '[%s]' {}", quote(text));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, format!("[{text}]").as_bytes());
        }
    }
}
