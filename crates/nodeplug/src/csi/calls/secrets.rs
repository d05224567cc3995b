//! The secrets of one call.

use std::collections::BTreeMap;
use std::fmt;

/// The key in a volume's context that may contain service account tokens.
pub(crate) const TOKENS_KEY: &str = "csi.storage.k8s.io/serviceAccount.tokens";

/// The credentials that a driver needs for its storage system. The `Debug` output shows only the
/// keys.
///
/// ```
/// let secrets = nodeplug::csi::Secrets::from_iter([("password", "open sesame")]);
/// assert_eq!(format!("{secrets:?}"), r#"{"password"}"#);
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(pub(crate) BTreeMap<String, String>);

impl Secrets {
    /// Returns an empty set of secrets.
    pub fn none() -> Self {
        Self::default()
    }

    /// Returns an iterator over the keys and values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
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
