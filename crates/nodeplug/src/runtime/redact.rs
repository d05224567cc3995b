//! Keeps secrets out of whatever a driver says back.

use serde_json::Value;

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
    /// Hides a secret as it is, and as a shell's trace or a JSON string would have it.
    pub(crate) fn hide(&mut self, secret: &[u8]) {
        let text = String::from_utf8_lossy(secret);
        self.hide_exactly(text.trim());
        self.hide_exactly(&escape_for_single_quotes(text.trim()));
        self.hide_exactly(&escape_for_json(text.trim()));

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

    /// For what may be as short as the mount flag `ro`, which is in every "error".
    pub(crate) fn hide_word(&mut self, word: &str) {
        if !word.is_empty() {
            self.words.push(word.to_owned());
        }
    }

    pub(crate) fn redact(&self, text: &str) -> String {
        // All matches are marked first, since replacing one form could expose the rest of another.
        let mut is_secret = vec![false; text.len()];
        for form in &self.forms {
            for (start, _) in text.match_indices(form.as_str()) {
                is_secret[start..start + form.len()].fill(true);
            }
        }
        for word in &self.words {
            for (start, _) in text.match_indices(word.as_str()) {
                let end = start + word.len();
                let is_in_word = text[..start].ends_with(char::is_alphanumeric)
                    || text[end..].starts_with(char::is_alphanumeric);
                if !is_in_word {
                    is_secret[start..end].fill(true);
                }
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
}

fn may_be_escaped(character: char) -> bool {
    !character.is_ascii() || character.is_control() || "'\"\\ ".contains(character)
}

fn escape_for_single_quotes(text: &str) -> String {
    text.replace('\'', r"'\''")
}

fn escape_for_json(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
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
