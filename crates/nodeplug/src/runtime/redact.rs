//! Keeps secrets out of whatever a driver says back.

use std::ops::Range;

use super::unescape::Unescaped;

/// A shorter part of a secret is not looked for, since it would match ordinary text.
const MIN_PART_LENGTH: usize = 4;

/// The secrets of one call. It has no `Debug`, so that it cannot end up in a log.
#[derive(Default)]
pub(crate) struct Redactor {
    /// Every form in which one of them is likely to be echoed. None is empty.
    forms: Vec<String>,
    /// Forms that count only where they are no part of a longer word.
    words: Vec<String>,
}

impl Redactor {
    /// Hides a secret as it is, and as a shell's trace or an HTML form would have it. Escapes of
    /// JSON, Go and URLs need no form of their own, since [`redact`](Self::redact) undoes them.
    pub(crate) fn hide(&mut self, secret: &[u8]) {
        let text = String::from_utf8_lossy(secret);
        self.hide_exactly(text.trim());
        self.hide_exactly(&escape_for_single_quotes(text.trim()));
        self.hide_exactly(&text.trim().replace(' ', "+"));

        let in_octal = escape_in_octal(secret);
        let lines = text.lines().chain(in_octal.lines());
        // Both of those leave whole what lies between the characters that they escape.
        let plain_runs = text.split(may_be_escaped);
        for part in lines.chain(plain_runs) {
            if part.len() >= MIN_PART_LENGTH {
                self.hide_exactly(part);
            }
        }
    }

    pub(crate) fn hide_exactly(&mut self, form: &str) {
        if !form.is_empty() {
            self.forms.push(form.to_owned());
        }
    }

    /// For a value that is short enough to occur inside ordinary words.
    pub(crate) fn hide_word(&mut self, word: &str) {
        if !word.is_empty() {
            self.words.push(word.to_owned());
        }
    }

    pub(crate) fn redact(&self, text: &str) -> String {
        // All matches are marked first, since replacing one form could expose the rest of another.
        let mut is_secret = vec![false; text.len()];
        let plain = Unescaped::none(text);
        let without_backslashes = plain.without_backslashes();
        let readings = [
            plain.without_percents(),
            without_backslashes.without_percents(),
            // JSON inside JSON, or inside a quoted string.
            without_backslashes.without_backslashes(),
            without_backslashes,
            plain,
        ];
        for reading in &readings {
            for found in self.find_in(reading.text()) {
                is_secret[reading.source_of(found)].fill(true);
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

    fn find_in(&self, text: &str) -> Vec<Range<usize>> {
        let places_of = |part: &String| -> Vec<Range<usize>> {
            let starts = text.match_indices(part.as_str());
            starts.map(|(start, _)| start..start + part.len()).collect()
        };
        let is_whole_word = |place: &Range<usize>| {
            !text[..place.start].ends_with(char::is_alphanumeric)
                && !text[place.end..].starts_with(char::is_alphanumeric)
        };
        let words = self.words.iter().flat_map(places_of).filter(is_whole_word);
        self.forms.iter().flat_map(places_of).chain(words).collect()
    }
}

fn may_be_escaped(character: char) -> bool {
    !character.is_ascii() || character.is_control() || "'\"\\ ".contains(character)
}

fn escape_for_single_quotes(text: &str) -> String {
    text.replace('\'', r"'\''")
}

/// In the C locale, bash traces the bytes that are not ASCII in octal.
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
        redactor.hide("p@s/<w&é \"d😀".as_bytes());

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
