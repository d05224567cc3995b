//! Removes secrets from the messages that a driver returns.

use std::ops::Range;

use super::unescape::Unescaped;

/// The minimum length at which a part of a secret, such as one of its lines, is redacted on its
/// own. A shorter part would match ordinary text.
const MIN_PART_LENGTH: usize = 4;

/// Redacts the secrets of one call. It does not implement `Debug`, so that it cannot end up in a
/// log.
#[derive(Default)]
pub(crate) struct Redactor {
    /// Every form in which a driver is likely to echo one of the secrets. No form is empty.
    forms: Vec<String>,
    /// Values that are redacted only where they are not part of a longer word.
    words: Vec<String>,
}

impl Redactor {
    /// Adds a secret, both verbatim and as it would appear in a shell trace or an HTML form. JSON,
    /// Go and URL escapes need no separate forms, because [`redact`](Self::redact) decodes them.
    pub(crate) fn add_secret(&mut self, secret: &[u8]) {
        let text = String::from_utf8_lossy(secret);
        self.add_literal(text.trim());
        self.add_literal(&escape_for_single_quotes(text.trim()));
        self.add_literal(&text.trim().replace(' ', "+"));

        let in_octal = escape_in_octal(secret);
        let lines = text.lines().chain(in_octal.lines());
        // Shell traces and form encoding leave the text between escaped characters intact, so also
        // redact each run of characters that need no escaping.
        let plain_runs = text.split(may_be_escaped);
        for part in lines.chain(plain_runs) {
            if part.len() >= MIN_PART_LENGTH {
                self.add_literal(part);
            }
        }
    }

    /// Adds a string to redact as it is, without deriving other forms from it.
    pub(crate) fn add_literal(&mut self, form: &str) {
        if !form.is_empty() {
            self.forms.push(form.to_owned());
        }
    }

    /// Adds a value to redact only as a whole word. Use this for a value that is short enough to
    /// occur inside ordinary words.
    pub(crate) fn add_word(&mut self, word: &str) {
        if !word.is_empty() {
            self.words.push(word.to_owned());
        }
    }

    pub(crate) fn redact(&self, text: &str) -> String {
        // Mark all matches before replacing any, because matches can overlap. Replacing one match
        // first could break another, and leave the rest of that secret visible.
        let mut is_secret = vec![false; text.len()];
        let plain = Unescaped::verbatim(text);
        let backslash_decoded = plain.decode_backslash_escapes();
        let decodings = [
            plain.decode_percent_escapes(),
            backslash_decoded.decode_percent_escapes(),
            // JSON inside JSON, or inside a quoted string.
            backslash_decoded.decode_backslash_escapes(),
            backslash_decoded,
            plain,
        ];
        for decoding in &decodings {
            for found in self.find_secrets(decoding.text()) {
                is_secret[decoding.source_range(found)].fill(true);
            }
        }

        let mut redacted = String::new();
        for (index, character) in text.char_indices() {
            if !is_secret[index] {
                redacted.push(character);
            } else if index == 0 || !is_secret[index - 1] {
                redacted.push_str("[redacted]");
            }
        }
        redacted
    }

    fn find_secrets(&self, text: &str) -> Vec<Range<usize>> {
        let find_matches = |part: &String| -> Vec<Range<usize>> {
            let starts = text.match_indices(part.as_str());
            starts.map(|(start, _)| start..start + part.len()).collect()
        };
        let is_whole_word = |range: &Range<usize>| {
            !text[..range.start].ends_with(char::is_alphanumeric)
                && !text[range.end..].starts_with(char::is_alphanumeric)
        };
        let words = self
            .words
            .iter()
            .flat_map(find_matches)
            .filter(is_whole_word);
        self.forms
            .iter()
            .flat_map(find_matches)
            .chain(words)
            .collect()
    }
}

fn may_be_escaped(character: char) -> bool {
    !character.is_ascii() || character.is_control() || "'\"\\ ".contains(character)
}

fn escape_for_single_quotes(text: &str) -> String {
    text.replace('\'', r"'\''")
}

/// Escapes non-ASCII bytes in octal, as bash does in a trace in the C locale.
fn escape_in_octal(bytes: &[u8]) -> String {
    let mut escaped = String::new();
    for &byte in bytes {
        if byte.is_ascii() {
            escaped.push(char::from(byte));
        } else {
            escaped.push_str(&format!("\\{byte:03o}"));
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_however_it_is_escaped() {
        let mut redactor = Redactor::default();
        redactor.add_secret("p@s/<w&é \"d😀".as_bytes());

        for escaped in [
            "p%40s%2F%3Cw%26%C3%A9%20%22d%F0%9F%98%80",
            "p%40s%2f%3cw%26%c3%a9+%22d%f0%9f%98%80",
            "p@s/%3Cw&é%20%22d😀",
            r#"p@s\/\u003cw\u0026\u00e9 \"d\ud83d\ude00"#,
            r#"p@s/\\u003cw\\u0026é \\\"d😀"#,
            r#"p@s/<w&\xc3\xa9 \"d\U0001f600"#,
        ] {
            let text = format!("100% of \\ is [{escaped}] here");
            assert_eq!(redactor.redact(&text), r"100% of \ is [[redacted]] here");
        }
    }
}
