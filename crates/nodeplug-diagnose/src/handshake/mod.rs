//! The read-only part of the kubelet's registration handshake, shared by `doctor` and `check`.
//!
//! `doctor` runs these calls against plugins in production, so do not add a call that could change
//! a plugin's state. `NotifyRegistrationStatus` and `ListAndWatch` can, so only `check` calls them.

mod calls;
mod failure;
mod validate;

pub(crate) use calls::{Caller, endpoint, kubelet_authority};
pub(crate) use failure::{CallFailure, CallFailureKind};
pub(crate) use validate::{check_name, check_type, choose_version};
