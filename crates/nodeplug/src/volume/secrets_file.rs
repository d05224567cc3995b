//! Reads a driver's secrets from a file: a map in YAML or JSON, or a Kubernetes Secret.
//!
//! No error message quotes a secret. The YAML parser's own messages quote the file's content, so
//! they are never shown.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeplug_util::disk;
use nodeplug_util::text::decode;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::error::Error;
use crate::csi::Secrets;
use crate::runtime::StateFile;

/// Kubernetes' size limit for a Secret, with room for the base64 encoding.
const MAX_BYTES: u64 = 2 << 20;

const SECRET_FIELDS: [&str; 7] = [
    "apiVersion",
    "kind",
    "metadata",
    "type",
    "immutable",
    "data",
    "stringData",
];

type Map = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Secret {
    kind: String,
    metadata: Option<BTreeMap<String, IgnoredAny>>,
    /// The values are base64-encoded.
    data: Option<Map>,
    string_data: Option<Map>,
}

/// Reads a file in the format of [`Definition::secrets_file`](super::Definition::secrets_file).
/// Dropping the future has no effect.
///
/// # Errors
///
/// Returns [`Invalid`](super::ErrorKind::Invalid) if the file cannot be read or parsed. The message
/// never quotes a secret.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
pub async fn read(path: &Path) -> Result<Secrets, Error> {
    let file = StateFile::new(path.to_owned());
    let read = disk::run(path, move || file.read(MAX_BYTES)).await;
    let secrets = match read.flatten() {
        Ok(bytes) => parse(&bytes),
        Err(error) => Err(format!(
            "cannot be read: {error}; restore it, or specify another file"
        )),
    };
    secrets
        .map_err(|reason| Error::invalid(format!("the secrets file {} {reason}", path.display())))
}

/// Parses the content of a [secrets file](super::Definition::secrets_file).
///
/// # Errors
///
/// Returns the rest of a sentence that starts with the file's name. It never quotes a secret.
pub fn parse(bytes: &[u8]) -> Result<Secrets, String> {
    let text = decode(bytes).ok_or("is not UTF-8 text; save it as UTF-8")?;
    let keys: BTreeMap<String, IgnoredAny> = deserialize(&text)?;
    let map = if keys.contains_key("apiVersion") && keys.contains_key("kind") {
        let secret: Secret = deserialize(&text)?;
        if secret.kind == "Secret" {
            reject_unknown_fields(&keys)?;
        }
        decode_secret(secret)?
    } else {
        deserialize(&text)?
    };

    if map.is_empty() {
        return Err("contains no secrets".into());
    }
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if map
        .keys()
        .any(|key| key.is_empty() || !key.chars().all(is_allowed))
    {
        return Err("has a key with characters other than letters, digits and -_.".into());
    }
    Ok(Secrets(map))
}

/// Rejects unknown fields, because the secrets under a mistyped field would be silently ignored.
fn reject_unknown_fields(fields: &BTreeMap<String, IgnoredAny>) -> Result<(), String> {
    let Some(unknown) = fields
        .keys()
        .find(|field| !SECRET_FIELDS.contains(&field.as_str()))
    else {
        return Ok(());
    };
    // The unknown field is not quoted, because it may be part of a secret.
    let without_separators = unknown.replace(['_', '-'], "");
    match SECRET_FIELDS
        .iter()
        .find(|field| field.eq_ignore_ascii_case(&without_separators))
    {
        Some(field) => Err(format!("has a misspelt field; write it as {field}")),
        None => Err(format!(
            "has a field that a Secret does not have; check the spelling and the indentation. \
             The fields are {}",
            SECRET_FIELDS.join(", ")
        )),
    }
}

/// Parses exactly one YAML or JSON document.
fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    // YAML reads the first word of an unquoted password that starts with `!` as a tag. Reject the
    // tag, so that the word is not silently dropped.
    let options = serde_saphyr::options! { reject_unsupported_tags: true };
    let documents: Result<Vec<T>, _> = serde_saphyr::from_str_multiple_with_options(text, options);
    let mut documents = documents.map_err(|error| {
        let at_line = match error.location() {
            Some(location) => format!(" at line {}", location.line()),
            None => String::new(),
        };
        format!(
            "is not valid{at_line}; write one Secret, or a line `KEY: VALUE` for each secret, with \
             each key once, no tabs, and quotes around a value that is empty or starts with a \
             symbol"
        )
    })?;
    match (documents.pop(), documents.is_empty()) {
        (Some(document), true) => Ok(document),
        (Some(_), false) => Err("contains several documents; write one Secret, or one map".into()),
        (None, _) => Err("contains no secrets".into()),
    }
}

fn decode_secret(secret: Secret) -> Result<Map, String> {
    if secret.kind != "Secret" {
        return Err("contains a Kubernetes object that is not a Secret".into());
    }

    let metadata = secret.metadata.unwrap_or_default();
    if let Some(field) = ["data", "stringData"]
        .iter()
        .find(|field| metadata.contains_key(**field))
    {
        return Err(format!(
            "has {field} under metadata; indent it to the same level as metadata"
        ));
    }

    let mut values = Map::new();
    for (key, mut encoded) in secret.data.unwrap_or_default() {
        // The `base64` program wraps its output lines.
        encoded.retain(|c| !c.is_ascii_whitespace());
        let Ok(bytes) = STANDARD.decode(encoded) else {
            return Err(format!(
                "has invalid base64 in data.{key}; use stringData for plain text"
            ));
        };
        let Ok(text) = String::from_utf8(bytes) else {
            return Err(format!(
                "has a value in data.{key} that does not decode to UTF-8; use stringData for \
                 plain text"
            ));
        };
        values.insert(key, text);
    }
    // As in Kubernetes, `stringData` overrides `data`.
    values.extend(secret.string_data.unwrap_or_default());
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\n";

    #[test]
    fn every_format_yields_the_same_secrets() {
        let expected = Secrets::from_iter([("pin", "0123"), ("user", "no")]);
        let plain = "pin: 0123\nuser: no\n";
        let utf16 = format!("\u{feff}{plain}");

        for bytes in [
            Vec::from(plain),
            format!("{plain}---\n").into(),
            "\u{feff}# for the disks\r\n---\r\npin: 0123\r\nuser: no".into(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            r#"{"pin": "0123", "user": "no"}"#.into(),
            format!("{SECRET}data: {{pin: MDEyMw==, user: eA==}}\nstringData: {{user: no}}").into(),
        ] {
            assert_eq!(parse(&bytes).as_ref(), Ok(&expected), "{bytes:?}");
        }
    }

    #[test]
    fn a_file_in_another_encoding_is_refused() {
        let latin_1 = b"password: caf\xe9";
        let invalid_utf8_after_bom = b"\xef\xbb\xbfpassword: caf\xe9";
        let utf16_without_bom = b"a\0:\0 \0b\0";

        for bytes in [&latin_1[..], invalid_utf8_after_bom, utf16_without_bom] {
            assert!(parse(bytes).unwrap_err().contains("save it as UTF-8"));
        }
    }

    #[test]
    fn an_error_describes_the_mistake_without_quoting_the_file() {
        for (text, reason) in [
            ("password=hunter2".to_owned(), "KEY: VALUE"),
            ("a: b\npassword: [hunter2".into(), "line 2"),
            ("password: {a: hunter2}".into(), "line 1"),
            ("password: hunter2\npassword: b".into(), "line 2"),
            ("password: hunter2\n---\na: b".into(), "one Secret"),
            ("password=hunter2: x".into(), "a key with characters other"),
            (
                format!("{SECRET}data: {{password: hunter2!}}"),
                "use stringData",
            ),
            (
                format!("{SECRET}data: {{user: eA==}}\nstringdata: {{password: hunter2}}"),
                "write it as stringData",
            ),
            (
                format!("{SECRET}stringData:\n  user: a\npassword: hunter2"),
                "the indentation",
            ),
            (SECRET.replace("Secret", "ConfigMap"), "not a Secret"),
            ("password: !hunter2 horse".into(), "starts with a symbol"),
            (
                "apiVersion: v1\nkind: Secret\nmetadata:\n  stringData: {a: hunter2}".into(),
                "under metadata",
            ),
            ("{}".into(), "no secret"),
        ] {
            let error = parse(text.as_bytes()).unwrap_err();
            assert!(error.contains(reason), "{text}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
