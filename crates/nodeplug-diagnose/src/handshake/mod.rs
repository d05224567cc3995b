//! The part of the kubelet's handshake that changes nothing. `doctor` and `check` share it.
//!
//! `doctor` uses it on plugins that are in service, so no call belongs here that a plugin may act
//! on. `NotifyRegistrationStatus` and `ListAndWatch` are such calls, and only `check` makes them.

mod calls;
mod failure;
mod validate;

pub(crate) use calls::{Caller, endpoint, kubelet_authority};
pub(crate) use failure::{CallFailure, CallFailureKind};
pub(crate) use validate::{check_name, check_type, choose_version};
