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
