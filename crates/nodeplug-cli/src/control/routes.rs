//! The paths of the control API. A `POST` that the host refuses gets the reason as text.

/// `GET` gives a [`Status`](super::status::Status).
pub(crate) const STATUS: &str = "/status";
/// `GET` gives a status on one line, at once and after each batch of changes.
pub(crate) const WATCH_STATUS: &str = "/status/watch";
/// `GET` gives an [`Inventory`](super::devices::Inventory).
pub(crate) const DEVICES: &str = "/devices";
/// `POST` takes an [`AllocateRequest`](super::devices::AllocateRequest), and gives the allocation.
pub(crate) const ALLOCATE: &str = "/devices/allocate";
/// `POST` takes the name of an owner, and gives [`Released`](super::devices::Released).
pub(crate) const RELEASE: &str = "/devices/release";
/// `POST` takes [`Claims`](super::dra::Claims), and gives them back with their results.
pub(crate) const PREPARE: &str = "/dra/prepare";
/// `POST` takes and gives the same as for [`PREPARE`].
pub(crate) const UNPREPARE: &str = "/dra/unprepare";
/// `GET` gives an empty answer, which shows that the host is not stuck.
pub(crate) const PING: &str = "/ping";
