//! What a report lists beside its findings.

use serde::Serialize;

/// Something that could not be looked at.
///
/// ```
/// use nodeplug_diagnose::doctor::Skipped;
///
/// fn print(skipped: &Skipped) {
///     println!("skipped {}: {}", skipped.subject(), skipped.reason());
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Skipped {
    pub(super) subject: String,
    pub(super) reason: String,
}

impl Skipped {
    /// What was not looked at: a path, or words such as "the cluster".
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// What was in the way.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// A plugin that has passed every check that was run on it.
///
/// ```
/// use nodeplug_diagnose::doctor::Healthy;
///
/// fn is_our_driver(plugin: &Healthy) -> bool {
///     plugin.plugin_type() == "CSIPlugin" && plugin.name() == "disk.example.com"
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Healthy {
    #[serde(rename = "type")]
    pub(super) plugin_type: String,
    pub(super) name: String,
    pub(super) path: String,
}

impl Healthy {
    /// Its type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        &self.plugin_type
    }

    /// Its name. A device plugin that registers through `kubelet.sock` has its socket's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its socket, or a Flexvolume driver's directory, as the node sees it.
    pub fn path(&self) -> &str {
        &self.path
    }
}
