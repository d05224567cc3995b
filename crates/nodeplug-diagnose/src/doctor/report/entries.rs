//! What a report lists beside its findings.

use std::fmt::Display;

use serde::Serialize;

use super::finding::escaped;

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

/// A plugin that has passed every check that was run on it, and that the kubelet has taken.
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
    pub(super) fn new(plugin_type: &str, name: &str, path: impl Display) -> Self {
        Self {
            plugin_type: escaped(plugin_type),
            name: escaped(name),
            path: escaped(path),
        }
    }

    /// Its type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        &self.plugin_type
    }

    /// Its name. A device plugin has that of its resource, or if that is not known, of its socket.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its socket, or a Flexvolume driver's directory, as the node sees it. From afar it is a CSI
    /// driver's endpoint, and empty for any other plugin.
    pub fn path(&self) -> &str {
        &self.path
    }
}

/// A plugin in which nothing was found wrong, but with no evidence that the kubelet has taken it.
///
/// ```
/// use nodeplug_diagnose::doctor::Unconfirmed;
///
/// fn print(plugin: &Unconfirmed) {
///     println!("{} may not be registered: {}", plugin.name(), plugin.reason());
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Unconfirmed {
    #[serde(flatten)]
    pub(super) plugin: Healthy,
    pub(super) reason: String,
}

impl Unconfirmed {
    /// Its type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        self.plugin.plugin_type()
    }

    /// Its name, as with [`Healthy::name`].
    pub fn name(&self) -> &str {
        self.plugin.name()
    }

    /// Its socket, as with [`Healthy::path`].
    pub fn path(&self) -> &str {
        self.plugin.path()
    }

    /// Why there is no evidence.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
