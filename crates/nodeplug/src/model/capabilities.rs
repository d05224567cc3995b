//! The capabilities of a Flexvolume driver, which the registry shows.
//!
//! They are defined here so that the registry does not have to import `flex`.

use serde::Serialize;

/// The type under which the registry lists Flexvolume drivers.
pub(crate) const FLEX_PLUGIN_TYPE: &str = "FlexVolume";

/// The capabilities that a Flexvolume driver reports from `init`. They serialise with the
/// protocol's key names.
///
/// ```
/// fn must_attach_first(driver: &nodeplug::flex::Driver) -> bool {
///     driver.capabilities().attach()
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Capabilities {
    pub(crate) attach: bool,
    pub(crate) selinux_relabel: bool,
    pub(crate) fs_group: bool,
    pub(crate) supports_metrics: bool,
    #[serde(rename = "requiresFSResize")]
    pub(crate) requires_fs_resize: bool,
}

impl Capabilities {
    /// Whether the driver supports the attach and device calls. Defaults to true.
    pub fn attach(self) -> bool {
        self.attach
    }

    /// Whether the driver's volumes may be relabelled for SELinux. Defaults to true.
    pub fn selinux_relabel(self) -> bool {
        self.selinux_relabel
    }

    /// Whether the caller should apply the pod's `fsGroup` after `mount`. Defaults to true.
    pub fn fs_group(self) -> bool {
        self.fs_group
    }

    /// Whether `statfs` on the mount returns the volume's usage. Defaults to false.
    pub fn supports_metrics(self) -> bool {
        self.supports_metrics
    }

    /// Whether expanding a volume needs a step on the node. Defaults to true.
    pub fn requires_fs_resize(self) -> bool {
        self.requires_fs_resize
    }
}
