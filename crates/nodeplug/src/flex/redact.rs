//! Keeps a call's secrets out of whatever the driver says back.

use std::ffi::OsString;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeplug_wire::text::printable;
use serde_json::{Map, Value};

use super::options::SECRET_PREFIX;

const NOISE_BYTES: usize = 1200;

/// Every form in which a secret is likely to be echoed.
#[derive(Default)]
pub(super) struct Secrets(Vec<String>);

impl Secrets {
    pub(super) fn in_arguments(args: &[OsString]) -> Self {
        let objects = args
            .iter()
            .filter_map(|arg| serde_json::from_str::<Map<String, Value>>(arg.to_str()?).ok());
        let mut forms = Vec::new();
        for (_, value) in objects
            .flatten()
            .filter(|(key, _)| key.starts_with(SECRET_PREFIX))
        {
            let Value::String(encoded) = value else {
                continue;
            };
            let raw = STANDARD.decode(&encoded).unwrap_or_default();
            // In the C locale, bash traces other bytes than ASCII in octal.
            let octal = |&byte: &u8| {
                if byte.is_ascii() {
                    char::from(byte).into()
                } else {
                    format!("\\{byte:03o}")
                }
            };
            let in_octal: String = raw.iter().map(octal).collect();
            let raw = String::from_utf8_lossy(&raw);
            forms.extend(
                [&*raw, &in_octal]
                    .into_iter()
                    .flat_map(str::lines)
                    .filter(|line| line.len() >= 4)
                    .map(String::from),
            );
            // A shell's trace or a JSON string escapes these characters, but leaves whole what lies between them.
            let pieces =
                raw.split(|c: char| !c.is_ascii() || c.is_control() || "'\"\\ ".contains(c));
            forms.extend(pieces.filter(|piece| piece.len() >= 4).map(String::from));
            let in_json = Value::from(raw.trim()).to_string();
            forms.extend(
                [
                    raw.trim(),
                    &raw.trim().replace('\'', r"'\''"),
                    &in_json[1..in_json.len() - 1],
                ]
                .map(String::from),
            );
            forms.push(encoded.trim_end_matches('=').into());
        }
        forms.retain(|form| !form.is_empty());
        Self(forms)
    }

    /// Standard error, fit for a log. Its end is kept, since that is where the cause of a failure stands.
    pub(super) fn noise(&self, stderr: &str) -> Option<String> {
        let safe = self.redact(stderr.trim());
        let tail = &safe[safe.ceil_char_boundary(safe.len().saturating_sub(NOISE_BYTES))..];
        (!safe.is_empty()).then(|| printable(tail))
    }

    /// Overlapping matches are merged first: replacing one form must not expose the rest of another.
    pub(super) fn redact(&self, text: &str) -> String {
        let mut hidden = vec![false; text.len()];
        for (start, form) in self
            .0
            .iter()
            .flat_map(|form| text.match_indices(form.as_str()))
        {
            hidden[start..start + form.len()].fill(true);
        }
        let mut safe = String::new();
        for (index, c) in text.char_indices() {
            if !hidden[index] {
                safe.push(c);
            } else if index == 0 || !hidden[index - 1] {
                safe.push_str("[redacted]");
            }
        }
        safe
    }
}
