//! The files that users give to a command.

mod file;
pub(crate) mod manifests;
mod text;

pub(crate) use file::{name_of, open};
pub(crate) use text::read_text;
