//! Typed CSI calls for a driver's volumes. They do not track the state of a volume, which is the
//! job of [`volume`](crate::volume).

mod access;
mod capabilities;
mod client;
mod controller;
mod error;
mod listing;
mod node;
mod observer;
mod published_nodes;
mod redaction;
mod secrets;
mod snapshots;
mod stats;
mod volume;

pub use access::{Access, AccessMode, UnknownAccessMode};
pub use capabilities::{Capabilities, NodeCapabilities};
pub use client::Client;
pub(super) use client::SharedState;
pub use controller::{Attachment, Expansion, NewVolume};
pub use error::{Error, ErrorKind};
pub use node::Target;
pub use observer::CallReport;
pub(crate) use redaction::{redact_mount_flags, redact_settings};
pub use secrets::Secrets;
pub(crate) use secrets::TOKENS_KEY;
pub(crate) use snapshots::Snapshot;
pub use stats::{Stats, Usage};
pub use volume::Volume;
