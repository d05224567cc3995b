//! Text from a peer, made safe for terminals and logs.

use std::error::Error;

const MAX_BYTES: usize = 2048;

/// Escapes control and direction characters, and cuts the result at about 2 KiB.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len().min(MAX_BYTES));
    for c in text.chars() {
        if safe.len() >= MAX_BYTES {
            safe.push('…');
            break;
        }
        if c.is_control()
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Escapes in JSON what Go escapes beyond need. Programs that compare or cut the text see the difference.
pub fn escape_like_go(json: String) -> String {
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
    ['<', '>', '&', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(json, escape)
}

/// An error and its causes on one printable line.
pub fn with_causes(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    printable(&line)
}

/// A failed call on one printable line.
pub fn describe_status(status: &tonic::Status) -> String {
    match status.source() {
        // Only a status made on our side has a source, and its code then says nothing.
        Some(cause) => format!(
            "the connection broke, or the peer does not speak gRPC: {}",
            with_causes(cause)
        ),
        None if status.message().is_empty() => format!("{:?}", status.code()),
        None => printable(&format!("{:?}: {}", status.code(), status.message())),
    }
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
        assert!(cut.len() < MAX_BYTES + 8 && cut.ends_with('…'));
    }
}
