//! The read-only part of the kubelet's registration handshake, shared by `doctor` and `check`.
//!
//! `doctor` runs these calls against plugins in production, so do not add a call that could change
//! a plugin's state. `NotifyRegistrationStatus` and `ListAndWatch` can change it, so only `check`
//! calls them.

mod calls;
mod failure;
mod validate;

pub use calls::{Caller, endpoint_path, kubelet_authority};
pub use failure::{CallFailure, CallFailureKind};
pub use validate::{check_name, check_type, choose_version};
