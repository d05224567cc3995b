//! CSI drivers: which of them are registered, and what each says about this node.
//!
//! Give [`Drivers`] to a host as the handler for [`PLUGIN_TYPE`], and look drivers up in it.
//! A [`Client`] makes single calls on their volumes. To have those made in order, and remembered
//! through a crash, use [`volume`](crate::volume).

mod calls;
mod driver;
mod drivers;
mod instance;
mod table;

pub(crate) use calls::TOKENS_KEY;
pub use calls::{
    Access, AccessMode, Attachment, Capabilities, Client, Error, ErrorKind, Expansion, NewVolume,
    Secrets, Stats, Target, UnknownAccessMode, Usage, Volume,
};
pub use driver::Driver;
pub use drivers::Drivers;
pub use instance::Instance;

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::CSI_PLUGIN;
