//! Flags that several commands share.

pub(crate) mod cluster;
pub(crate) mod kubectl;
pub(crate) mod root;

/// Parses the `KEY=VALUE` of a flag.
pub(crate) fn key_value(text: &str) -> Result<(String, String), &'static str> {
    let Some((key, value)) = text.split_once('=') else {
        return Err("write it as KEY=VALUE");
    };
    Ok((key.into(), value.into()))
}
