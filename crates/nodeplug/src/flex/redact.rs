//! Keeps a call's secrets out of whatever the driver says back.

use std::ffi::OsString;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeplug_wire::text::printable;
use serde_json::{Map, Value};

use super::options::SECRET_PREFIX;

/// How many bytes of standard error go into a message or a log line.
const TAIL_LENGTH: usize = 1200;
/// A shorter part of a secret is not looked for, since it would match ordinary text.
const MIN_PART_LENGTH: usize = 4;

/// The secrets of one call. It has no `Debug`, so that it cannot end up in a log.
pub(super) struct Secrets {
    /// Every form in which one of them is likely to be echoed. None is empty.
    forms: Vec<String>,
}

impl Secrets {
    /// Finds the secrets in those arguments that are JSON objects.
    pub(super) fn in_arguments(args: &[OsString]) -> Self {
        let mut forms = Vec::new();
        for arg in args {
            let Some(text) = arg.to_str() else {
                continue;
            };
            let Ok(options) = serde_json::from_str::<Map<String, Value>>(text) else {
                continue;
            };
            for (key, value) in &options {
                if key.starts_with(SECRET_PREFIX)
                    && let Some(encoded) = value.as_str()
                {
                    forms.extend(forms_of(encoded));
                }
            }
        }
        forms.retain(|form| !form.is_empty());
        Self { forms }
    }

    /// Makes standard error fit for a log, or gives `None` if it is blank. Its end is kept, since
    /// that is where the cause of a failure stands.
    pub(super) fn redacted_tail(&self, stderr: &str) -> Option<String> {
        let redacted = self.redact(stderr.trim());
        if redacted.is_empty() {
            return None;
        }
        let start = redacted.ceil_char_boundary(redacted.len().saturating_sub(TAIL_LENGTH));
        Some(printable(&redacted[start..]))
    }

    /// Makes a driver's text fit for a message.
    pub(super) fn printable(&self, text: &str) -> String {
        printable(&self.redact(text))
    }

    fn redact(&self, text: &str) -> String {
        // All matches are marked first, since replacing one form could expose the rest of another.
        let mut is_secret = vec![false; text.len()];
        for form in &self.forms {
            for (start, _) in text.match_indices(form.as_str()) {
                is_secret[start..start + form.len()].fill(true);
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

/// The forms of one secret, which the driver gets in base64.
fn forms_of(encoded: &str) -> Vec<String> {
    let bytes = STANDARD.decode(encoded).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let mut forms = vec![
        encoded.trim_end_matches('=').to_owned(),
        text.trim().to_owned(),
        escape_for_single_quotes(text.trim()),
        escape_for_json(text.trim()),
    ];

    let in_octal = escape_in_octal(&bytes);
    let lines = text.lines().chain(in_octal.lines());
    // A shell's trace or a JSON string leaves whole what lies between the characters it escapes.
    let plain_runs = text.split(may_be_escaped);
    for part in lines.chain(plain_runs) {
        if part.len() >= MIN_PART_LENGTH {
            forms.push(part.to_owned());
        }
    }
    forms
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
