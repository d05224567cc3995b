//! The types that the other modules share. This module imports nothing else from this project.

mod capabilities;
mod handler_error;
mod info;
mod state;

pub use capabilities::Capabilities;
pub(crate) use capabilities::FLEX_PLUGIN_TYPE;
pub(crate) use handler_error::FailureKind;
pub use handler_error::HandlerError;
pub(crate) use info::{Generation, Info, RegistrationStatus};
pub use state::{Reason, State};
