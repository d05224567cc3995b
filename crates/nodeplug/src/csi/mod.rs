//! CSI drivers: which ones are registered, and what each reports about this node.
//!
//! Pass [`Drivers`] to a host as the handler for [`PLUGIN_TYPE`], and use it to look up drivers. A
//! [`Client`] makes individual calls for a driver's volumes. To have the calls made in the right
//! order and recovered after a crash, use [`volume`](crate::volume).

mod calls;
mod driver;
mod drivers;
mod instance;
mod table;

pub use calls::{
    Access, AccessMode, Attachment, CallReport, Capabilities, Client, Error, ErrorKind, Expansion,
    NewVolume, NodeCapabilities, Secrets, Stats, Target, UnknownAccessMode, Usage, Volume,
};
pub(crate) use calls::{Snapshot, TOKENS_KEY, redact_mount_flags, redact_settings};
pub use driver::Driver;
pub use drivers::Drivers;
pub use instance::Instance;

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::CSI_PLUGIN;
