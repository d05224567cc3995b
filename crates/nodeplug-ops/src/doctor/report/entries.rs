//! The entries of a report other than findings: skipped checks, and healthy or unconfirmed plugins.

use std::fmt::Display;

use serde::Serialize;

use super::finding::escaped;

/// Something that could not be checked, and the reason.
///
/// ```
/// use nodeplug_ops::doctor::Skipped;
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
    /// Returns what was not checked: a path, or a description such as "the cluster".
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// Returns why the check was skipped.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// A plugin that passed every check that was run on it, and that the kubelet has registered.
///
/// ```
/// use nodeplug_ops::doctor::Healthy;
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

    /// Returns the plugin's type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        &self.plugin_type
    }

    /// Returns the plugin's name. For a device plugin this is its resource name, or the file name
    /// of its socket if the resource is unknown.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the plugin's socket, or a Flexvolume driver's directory, as the node sees it. In an
    /// examination through the API server, this is the endpoint of a CSI driver, and empty for any
    /// other plugin.
    pub fn path(&self) -> &str {
        &self.path
    }
}

/// A plugin that passed its checks, but for which there is no evidence that the kubelet has
/// registered it.
///
/// ```
/// use nodeplug_ops::doctor::Unconfirmed;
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
    /// Returns the plugin's type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        self.plugin.plugin_type()
    }

    /// Returns the plugin's name. See [`Healthy::name`].
    pub fn name(&self) -> &str {
        self.plugin.name()
    }

    /// Returns the plugin's socket. See [`Healthy::path`].
    pub fn path(&self) -> &str {
        self.plugin.path()
    }

    /// Returns why the registration could not be confirmed.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
