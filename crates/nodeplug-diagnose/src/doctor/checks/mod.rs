pub(super) mod csinode;
pub(super) mod flex;
pub(super) mod inotify;
pub(super) mod registration;
