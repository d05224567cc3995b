//! Flags that several commands share.

pub(crate) mod cluster;
pub(crate) mod root;

/// Parses the `KEY=VALUE` of a flag.
pub(crate) fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("write it as KEY=VALUE")
}
