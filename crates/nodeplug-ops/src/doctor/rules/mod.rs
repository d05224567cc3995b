//! The checks that turn facts into findings. Each file lists its finding codes at the top.

pub(super) mod advice;
pub(super) mod allocatable;
pub(super) mod csinode;
pub(super) mod device_socket;
pub(super) mod duplicates;
mod endpoint;
pub(super) mod evidence;
pub(super) mod flex;
pub(super) mod hung;
pub(super) mod inotify;
pub(super) mod kubelet;
pub(super) mod mounts;
pub(super) mod peers;
pub(super) mod registration;
mod socket;
pub(super) mod topology;
pub(super) mod unwatched;
pub(super) mod volumes;
pub(super) mod waiting;
