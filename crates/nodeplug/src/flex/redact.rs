//! Redacts a call's secrets from the driver's output.

use std::ffi::OsString;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeplug_util::text::printable;
use serde_json::{Map, Value};

use super::options::SECRET_PREFIX;
use crate::runtime::Redactor;

/// The maximum number of bytes of standard error that are included in a message or a log line.
const MAX_TAIL_LENGTH: usize = 1200;

/// The secrets of one call.
pub(super) struct Secrets(Redactor);

impl Secrets {
    /// Collects the secrets from the arguments that are JSON objects.
    pub(super) fn from_arguments(args: &[OsString]) -> Self {
        let mut redactor = Redactor::default();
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
                    // The driver receives the secret in base64, so hide both forms.
                    redactor.add_literal(encoded.trim_end_matches('='));
                    redactor.add_secret(&STANDARD.decode(encoded).unwrap_or_default());
                }
            }
        }
        Self(redactor)
    }

    /// Redacts, truncates and escapes standard error for a log, or returns `None` if it is blank.
    /// The end is kept, because the cause of a failure is printed last.
    pub(super) fn redacted_tail(&self, stderr: &str) -> Option<String> {
        let redacted = self.0.redact(stderr.trim());
        if redacted.is_empty() {
            return None;
        }
        let start = redacted.ceil_char_boundary(redacted.len().saturating_sub(MAX_TAIL_LENGTH));
        Some(printable(&redacted[start..]))
    }

    /// Redacts and escapes a driver's text for use in a message.
    pub(super) fn redact_and_escape(&self, text: &str) -> String {
        printable(&self.0.redact(text))
    }
}
