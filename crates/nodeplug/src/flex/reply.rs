//! Parses a driver's reply from its output.

use std::fmt;
use std::process::ExitStatus;

use serde::Serialize;
use serde_json::{Map, Value};

use super::output::{MAX_OUTPUT, Output};
use super::redact::Secrets;
use crate::model::Capabilities;

const SUCCESS: &str = "Success";
const FAILURE: &str = "Failure";
const NOT_SUPPORTED: &str = "Not supported";

type Object = Map<String, Value>;

/// A reply of `Success` or `Not supported`, from [`Executable::call`](super::Executable::call).
///
/// It serialises with the keys of the Flexvolume protocol, and with secrets redacted.
///
/// ```
/// use nodeplug::flex::Reply;
///
/// fn show(reply: &Reply) -> serde_json::Result<()> {
///     if let Some(noise) = reply.noise() {
///         eprintln!("a kubelet would fail this call, because the driver printed {noise:?}");
///     }
///     println!("{}", serde_json::to_string(reply)?);
///     Ok(())
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reply {
    status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    #[serde(rename = "device", skip_serializing_if = "Option::is_none")]
    redacted_device: Option<String>,
    #[serde(rename = "volumeName", skip_serializing_if = "Option::is_none")]
    redacted_volume_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) attached: Option<bool>,
    /// Not redacted, because later calls pass this value back to the driver.
    #[serde(skip)]
    pub(super) device: String,
    /// Not redacted, for the same reason as `device`.
    #[serde(skip)]
    pub(super) volume_name: String,
    #[serde(skip)]
    capabilities: Capabilities,
    #[serde(skip)]
    noise: Option<String>,
}

/// A driver replied `Failure`, or printed no valid reply. All of the text is redacted and safe to
/// print.
///
/// The message is printed after the call's name, as in "mount printed no reply".
#[derive(Debug)]
pub(super) struct ReplyError {
    kind: ReplyErrorKind,
    /// The end of the driver's standard error.
    stderr_tail: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum ReplyErrorKind {
    #[error("printed over 1 MiB")]
    TooLong,
    #[error("printed no reply ({0})")]
    NoReply(ExitStatus),
    #[error("printed a reply that is not one JSON object ({exit}): {text}")]
    NotAnObject { exit: ExitStatus, text: String },
    #[error("printed a reply whose {key:?} is not {expected}")]
    WrongType {
        key: &'static str,
        expected: &'static str,
    },
    #[error("answered with the unknown status {0:?}; it must be Success, Failure or Not supported")]
    UnknownStatus(String),
    #[error("answered Success, but ended with {0}")]
    SuccessWithFailedExit(ExitStatus),
    #[error("failed: {}", .0.as_deref().unwrap_or("the driver returned no message"))]
    Failure(Option<String>),
}

impl ReplyError {
    /// Whether the reply was a valid `Failure`.
    pub(super) fn is_failure_reply(&self) -> bool {
        matches!(self.kind, ReplyErrorKind::Failure(_))
    }
}

impl fmt::Display for ReplyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(stderr_tail) = &self.stderr_tail {
            write!(f, "; on standard error: {stderr_tail}")?;
        }
        Ok(())
    }
}

impl Reply {
    /// False if the driver replied `Not supported`.
    pub fn is_supported(&self) -> bool {
        self.status == SUCCESS
    }

    /// The capabilities in a reply to `init`, with the default for each one that is omitted.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Any text that the driver wrote to standard error besides its reply. The kubelet would have
    /// failed the call, because it parses standard output and standard error together as the reply.
    pub fn noise(&self) -> Option<&str> {
        self.noise.as_deref()
    }

    pub(super) fn parse(output: &Output, secrets: &Secrets) -> Result<Self, ReplyError> {
        if output.stdout.len() > MAX_OUTPUT {
            return Err(ReplyError {
                kind: ReplyErrorKind::TooLong,
                stderr_tail: None,
            });
        }
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);

        let mut json = stdout.trim();
        let mut noise = stderr.trim().to_owned();
        // The kubelet merges both streams, so many drivers print their reply to standard error.
        if json.is_empty()
            && let Some(object) = find_object(stderr.trim())
        {
            json = object;
            noise = noise.replace(object, "");
        }

        let noise = secrets.redacted_tail(&noise);
        match Self::from_json(json, output.status, secrets) {
            Ok(reply) => Ok(Self { noise, ..reply }),
            Err(kind) => Err(ReplyError {
                kind,
                stderr_tail: noise,
            }),
        }
    }

    fn from_json(json: &str, exit: ExitStatus, secrets: &Secrets) -> Result<Self, ReplyErrorKind> {
        if json.is_empty() {
            return Err(ReplyErrorKind::NoReply(exit));
        }
        let Ok(object) = serde_json::from_str(json) else {
            let text = secrets.redact_and_escape(json);
            return Err(ReplyErrorKind::NotAnObject { exit, text });
        };

        let reply = Self::from_object(&object, secrets)?;
        match reply.status.as_str() {
            SUCCESS if exit.success() => Ok(reply),
            SUCCESS => Err(ReplyErrorKind::SuccessWithFailedExit(exit)),
            // Drivers send this reply with both zero and non-zero exit statuses.
            NOT_SUPPORTED => Ok(reply),
            FAILURE => Err(ReplyErrorKind::Failure(reply.message)),
            other => Err(ReplyErrorKind::UnknownStatus(
                secrets.redact_and_escape(other),
            )),
        }
    }

    fn from_object(object: &Object, secrets: &Secrets) -> Result<Self, ReplyErrorKind> {
        let capabilities = field(object, "capabilities", "an object", Value::as_object)?;
        let status = string_field(object, "status")?;
        let message = string_field(object, "message")?;
        let device = string_field(object, "device")?;
        let volume_name = string_field(object, "volumeName")?;
        Ok(Self {
            status: status.unwrap_or_default().into(),
            message: message.map(|text| secrets.redact_and_escape(text)),
            redacted_device: device.map(|text| secrets.redact_and_escape(text)),
            redacted_volume_name: volume_name.map(|text| secrets.redact_and_escape(text)),
            attached: bool_field(object, "attached")?,
            device: device.unwrap_or_default().into(),
            volume_name: volume_name.unwrap_or_default().into(),
            capabilities: parse_capabilities(capabilities.unwrap_or(&Object::new()))?,
            noise: None,
        })
    }
}

/// Returns all of `text` if it is one JSON object, or else the last line that is a JSON object.
fn find_object(text: &str) -> Option<&str> {
    if is_object(text) {
        return Some(text);
    }
    text.lines().rfind(|line| is_object(line))
}

fn is_object(text: &str) -> bool {
    serde_json::from_str::<Object>(text).is_ok()
}

/// Parses the capabilities, with the kubelet's defaults.
fn parse_capabilities(object: &Object) -> Result<Capabilities, ReplyErrorKind> {
    Ok(Capabilities {
        attach: bool_field(object, "attach")?.unwrap_or(true),
        selinux_relabel: bool_field(object, "selinuxRelabel")?.unwrap_or(true),
        fs_group: bool_field(object, "fsGroup")?.unwrap_or(true),
        supports_metrics: bool_field(object, "supportsMetrics")?.unwrap_or(false),
        requires_fs_resize: bool_field(object, "requiresFSResize")?.unwrap_or(true),
    })
}

fn string_field<'a>(
    object: &'a Object,
    key: &'static str,
) -> Result<Option<&'a str>, ReplyErrorKind> {
    field(object, key, "a string", Value::as_str)
}

fn bool_field(object: &Object, key: &'static str) -> Result<Option<bool>, ReplyErrorKind> {
    field(object, key, "true or false", Value::as_bool)
}

/// Reads a field as Go's decoder does: keys match in any case, and null is the same as absent.
fn field<'a, T>(
    object: &'a Object,
    key: &'static str,
    expected: &'static str,
    convert: fn(&'a Value) -> Option<T>,
) -> Result<Option<T>, ReplyErrorKind> {
    for (name, value) in object {
        if name.eq_ignore_ascii_case(key) && !value.is_null() {
            return match convert(value) {
                Some(converted) => Ok(Some(converted)),
                None => Err(ReplyErrorKind::WrongType { key, expected }),
            };
        }
    }
    Ok(None)
}
