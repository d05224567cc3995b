//! A driver's answer.

use nodeplug_wire::text::printable;
use serde::Serialize;
use serde_json::{Map, Value};

use super::process::{MAX_OUTPUT, Output};
use super::redact::Secrets;
use crate::model::Capabilities;

/// An answer of `Success` or `Not supported`. It serialises under the protocol's keys, with secrets hidden.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reply {
    status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    #[serde(rename = "device", skip_serializing_if = "Option::is_none")]
    shown_device: Option<String>,
    #[serde(rename = "volumeName", skip_serializing_if = "Option::is_none")]
    shown_volume_name: Option<String>,
    #[serde(skip)]
    pub(super) volume_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) attached: Option<bool>,
    #[serde(skip)]
    pub(super) device: String,
    #[serde(skip)]
    capabilities: Capabilities,
    #[serde(skip)]
    noise: Option<String>,
}

impl Reply {
    /// False if the driver answered `Not supported`.
    pub fn is_supported(&self) -> bool {
        self.status == "Success"
    }

    /// The capabilities in an answer to `init`, with the default for each that is absent.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// What the driver wrote to standard error beside its answer. The kubelet would have failed the call for it.
    pub fn noise(&self) -> Option<&str> {
        self.noise.as_deref()
    }

    /// The error continues a sentence that starts with the call's name.
    pub(super) fn parse(output: &Output, secrets: &Secrets) -> Result<Self, String> {
        if output.stdout.len() > MAX_OUTPUT {
            return Err("printed over 1 MiB".into());
        }
        let (stdout, stderr) = (
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr),
        );
        let (answer, noise) = separate(stdout.trim(), stderr.trim());
        let safe = |text: &str| printable(&secrets.redact(text));
        let noise = secrets.noise(&noise);
        let with_noise = |reason: String| match &noise {
            Some(noise) => format!("{reason}; on standard error: {noise}"),
            None => reason,
        };
        let Ok(object) = serde_json::from_str(answer) else {
            return Err(with_noise(match answer {
                "" => format!("printed no reply ({})", output.status),
                _ => format!(
                    "printed a reply that is not one JSON object ({}): {}",
                    output.status,
                    safe(answer)
                ),
            }));
        };
        let mut reply = Self::from_object(&object, &safe).map_err(with_noise)?;
        let reason = match (reply.status.as_str(), output.status.success()) {
            ("Success", true) | ("Not supported", _) => {
                reply.noise = noise;
                return Ok(reply);
            }
            ("Success", false) => format!("answered Success, but ended with {}", output.status),
            ("Failure", _) => format!(
                "failed: {}",
                reply
                    .message
                    .as_deref()
                    .unwrap_or("the driver gave no message")
            ),
            (other, _) => {
                format!(
                    "answered the status {:?}; it must be Success, Failure or Not supported",
                    safe(other)
                )
            }
        };
        Err(with_noise(reason))
    }

    fn from_object(
        object: &Map<String, Value>,
        safe: &impl Fn(&str) -> String,
    ) -> Result<Self, String> {
        let text = |key| field(object, key, "a string", Value::as_str);
        let none = Map::new();
        let capabilities =
            field(object, "capabilities", "an object", Value::as_object)?.unwrap_or(&none);
        let capability = |key, default| {
            field(capabilities, key, "true or false", Value::as_bool)
                .map(|set| set.unwrap_or(default))
        };
        Ok(Self {
            status: text("status")?.unwrap_or_default().into(),
            message: text("message")?.map(safe),
            shown_device: text("device")?.map(safe),
            shown_volume_name: text("volumeName")?.map(safe),
            volume_name: text("volumeName")?.unwrap_or_default().into(),
            attached: field(object, "attached", "true or false", Value::as_bool)?,
            device: text("device")?.unwrap_or_default().into(),
            capabilities: Capabilities {
                attach: capability("attach", true)?,
                selinux_relabel: capability("selinuxRelabel", true)?,
                fs_group: capability("fsGroup", true)?,
                supports_metrics: capability("supportsMetrics", false)?,
                requires_fs_resize: capability("requiresFSResize", true)?,
            },
            noise: None,
        })
    }
}

/// The answer and the noise. The kubelet merges both streams, so many drivers answer on standard error.
fn separate<'a>(stdout: &'a str, stderr: &'a str) -> (&'a str, String) {
    let is_object = |text: &&str| serde_json::from_str::<Map<String, Value>>(text).is_ok();
    let on_stderr = || {
        std::iter::once(stderr)
            .chain(stderr.lines().rev())
            .find(is_object)
    };
    match stdout.is_empty().then(on_stderr).flatten() {
        Some(answer) => (answer, stderr.replace(answer, "")),
        None => (stdout, stderr.into()),
    }
}

/// As in Go, keys match in any case and null is the same as absent.
fn field<'a, T>(
    object: &'a Map<String, Value>,
    key: &str,
    expected: &str,
    read: impl Fn(&'a Value) -> Option<T>,
) -> Result<Option<T>, String> {
    let value = object
        .iter()
        .find(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_null());
    value
        .map(|(_, value)| {
            read(value).ok_or_else(|| format!("printed a reply whose {key:?} is not {expected}"))
        })
        .transpose()
}
