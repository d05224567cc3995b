//! What the registry shows of a Flexvolume driver.
//!
//! It is here so that the registry need not import `flex`.

use serde::Serialize;

/// The type under which the registry lists Flexvolume drivers.
pub(crate) const FLEX_PLUGIN_TYPE: &str = "FlexVolume";

/// What a Flexvolume driver can do, from its `init`. It serialises under the protocol's keys.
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
    /// Whether it takes the attach and device calls. True unless the driver says otherwise.
    pub fn attach(self) -> bool {
        self.attach
    }

    /// Whether its volumes may be relabelled for SELinux. True unless the driver says otherwise.
    pub fn selinux_relabel(self) -> bool {
        self.selinux_relabel
    }

    /// Whether the caller should apply the pod's `fsGroup` after `mount`. True unless the driver
    /// says otherwise.
    pub fn fs_group(self) -> bool {
        self.fs_group
    }

    /// Whether `statfs` on the mount gives the volume's usage. False unless the driver says
    /// otherwise.
    pub fn supports_metrics(self) -> bool {
        self.supports_metrics
    }

    /// Whether expansion needs a step on the node. True unless the driver says otherwise.
    pub fn requires_fs_resize(self) -> bool {
        self.requires_fs_resize
    }
}
