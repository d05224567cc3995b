//! The JSON encoding of a record: an object with a `version` field, which starts at 1.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The reason why a file's content is invalid, and how to fix it.
///
/// Each message continues a sentence that starts with the file's path. A syntax error quotes
/// nothing from the file, because a record can contain secret mount flags.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidRecordError {
    /// A later release has written the file.
    #[error(
        "has version {found}, but this nodeplug reads only up to version {newest}. Upgrade nodeplug"
    )]
    Version {
        /// The version of the file.
        found: u64,
        /// The newest version that can be read.
        newest: u64,
    },
    /// The file is not JSON, or has a missing, unknown or mistyped field.
    #[error("is damaged at line {line}, column {column}. Restore or repair it")]
    Syntax {
        /// The line of the error, counted from 1.
        line: usize,
        /// The column of the error.
        column: usize,
    },
    /// The file parses, but no host would have written these values.
    #[error("is damaged: {0}. Restore or repair it")]
    Content(String),
}

impl InvalidRecordError {
    /// Creates an [`InvalidRecordError::Content`].
    pub fn content(reason: impl ToString) -> Self {
        Self::Content(reason.to_string())
    }
}

/// The field that all versions of all records have.
#[derive(Deserialize)]
struct Header {
    version: u64,
}

/// Returns the version of a record, for a format whose versions are parsed into different types.
///
/// # Errors
///
/// Returns an error if the content is not a JSON object with a version.
pub fn parse_version(bytes: &[u8]) -> Result<u64, InvalidRecordError> {
    let Header { version } = serde_json::from_slice(bytes).map_err(syntax_error)?;
    Ok(version)
}

fn syntax_error(error: serde_json::Error) -> InvalidRecordError {
    InvalidRecordError::Syntax {
        line: error.line(),
        column: error.column(),
    }
}

/// Parses a record of any version up to `newest`.
///
/// The version is checked first. Otherwise the unknown fields of a newer format would be reported
/// as damage.
///
/// # Errors
///
/// Returns an error if the version is not supported, or if the content is not a valid `T`.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8], newest: u64) -> Result<T, InvalidRecordError> {
    match parse_version(bytes)? {
        0 => Err(InvalidRecordError::content("there is no version 0")),
        found if found > newest => Err(InvalidRecordError::Version { found, newest }),
        _ => serde_json::from_slice(bytes).map_err(syntax_error),
    }
}

/// Formats a record so that an operator can read and edit it.
///
/// # Errors
///
/// Returns an error if the record contains a path that is not UTF-8.
pub fn to_json(record: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(record)?;
    bytes.push(b'\n');
    Ok(bytes)
}
