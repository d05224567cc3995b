//! Text from a peer, made safe for terminals and logs.

use std::error::Error;

/// Where [`printable`] cuts, so that a peer cannot fill a log with one message.
const MAX_BYTES: usize = 2048;

/// The characters that Go's JSON encoder escapes although JSON does not require it.
const ESCAPED_BY_GO: [char; 5] = ['<', '>', '&', '\u{2028}', '\u{2029}'];

/// Escapes control and direction characters, and cuts the result at about 2 KiB.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len().min(MAX_BYTES));
    for c in text.chars() {
        if safe.len() >= MAX_BYTES {
            safe.push('…');
            break;
        }
        if c.is_control() || changes_layout(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Whether `c` is one of Unicode's line breaks, or changes the direction in which text is shown.
fn changes_layout(c: char) -> bool {
    matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes JSON as Go's encoder does, for programs that compare or cut the text without parsing it.
pub fn escape_like_go(mut json: String) -> String {
    for c in ESCAPED_BY_GO {
        let escaped = format!("\\u{:04x}", u32::from(c));
        json = json.replace(c, &escaped);
    }
    json
}

/// An error and its causes on one printable line.
pub fn with_causes(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    let mut next = error.source();
    while let Some(cause) = next {
        // Some errors of other crates repeat their source in their own message.
        let message = cause.to_string();
        if !line.contains(&message) {
            line.push_str(": ");
            line.push_str(&message);
        }
        next = cause.source();
    }
    printable(&line)
}

/// `text` as one word of a shell command, whatever is in it.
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
    fn long_text_is_cut() {
        let cut = printable(&"é".repeat(1 << 20));
        assert!(cut.len() < MAX_BYTES + 8);
        assert!(cut.ends_with('…'));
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
    fn a_shell_reads_any_text_back_as_it_was() {
        for text in ["", "a b", "it's", "$(id)`id`", "a;b|c", "~", "*", "\\\"!"] {
            let script = format!("printf '[%s]' {}", quote(text));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, format!("[{text}]").as_bytes());
        }
    }
}
