//! Reads the input files that users pass to a command.
#![expect(
    clippy::disallowed_methods,
    reason = "blocking is harmless: the command has nothing else to do, and a signal kills it"
)]

mod directory;
mod file;
pub(crate) mod manifests;
mod text;

pub(crate) use directory::{has_manifest_extension, manifest_files};
pub(crate) use file::{display_name, open};
pub(crate) use text::{into_text, read_small_text, read_text};
