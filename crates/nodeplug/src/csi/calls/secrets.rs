//! The secrets of one call, and how they stay out of its error.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::access::Access;
use crate::runtime::Redactor;

/// The key under which a volume's context may have tokens.
pub(crate) const TOKENS_KEY: &str = "csi.storage.k8s.io/serviceAccount.tokens";
/// A shorter value, such as the `4.1` of `nfsvers=4.1`, would match ordinary text.
const MIN_FLAG_VALUE_LENGTH: usize = 4;

/// What a driver needs to log in to its storage. Its `Debug` shows only the keys.
///
/// ```
/// let secrets = nodeplug::csi::Secrets::from_iter([("password", "open sesame")]);
/// assert_eq!(format!("{secrets:?}"), r#"{"password"}"#);
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(pub(crate) BTreeMap<String, String>);

impl Secrets {
    /// No secrets.
    pub fn none() -> Self {
        Self::default()
    }

    /// Hides these, and the mount flags and tokens of the same call.
    pub(super) fn redactor(&self, access: &Access, context: &BTreeMap<String, String>) -> Redactor {
        let mut redactor = Redactor::default();
        for secret in self.0.values().chain(context.get(TOKENS_KEY)) {
            redactor.hide(secret.as_bytes());
            redactor.hide_exactly(&STANDARD_NO_PAD.encode(secret));
        }

        for flag in access.mount_flags.iter().flat_map(|flags| flags.split(',')) {
            redactor.hide_word(flag);
            if let Some((_, value)) = flag.split_once('=')
                && value.len() >= MIN_FLAG_VALUE_LENGTH
            {
                redactor.hide(value.as_bytes());
            }
        }
        redactor
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Secrets {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter();
        Self(
            pairs
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        )
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_tokens_and_flags_are_hidden_and_ordinary_words_are_not() {
        let secrets = Secrets::from_iter([("password", "hunter2")]);
        let access = Access::file_system().mount_flags(["ro,key=abcdef"]);
        let tokens = r#"{"":{"token":"eyJhbGci"}}"#;
        let context = [(TOKENS_KEY.into(), tokens.into())].into();

        let redactor = secrets.redactor(&access, &context);

        assert_eq!(
            redactor.redact("error: -o ro,key=abcdef; abcdef hunter2 aHVudGVyMg== eyJhbGci"),
            "error: -o [redacted],[redacted]; [redacted] [redacted] [redacted]== [redacted]"
        );
    }
}
