//! The paths of the control API. A `POST` that the host refuses gets the reason as text.

/// `GET` gives a [`Status`](super::status::Status).
pub(crate) const STATUS: &str = "/status";
/// `GET` gives a status on one line, at once and after each batch of changes.
pub(crate) const WATCH_STATUS: &str = "/status/watch";
/// `GET` gives an [`Inventory`](super::devices::Inventory).
pub(crate) const DEVICES: &str = "/devices";
/// `POST` takes an [`AllocateRequest`](super::devices::AllocateRequest), and gives
/// [`Allocated`](super::devices::Allocated).
pub(crate) const ALLOCATE: &str = "/devices/allocate";
/// `POST` takes the name of an owner, and gives [`Released`](super::devices::Released).
pub(crate) const RELEASE: &str = "/devices/release";
/// `POST` takes [`Claims`](super::dra::Claims), and gives them back with their results.
pub(crate) const PREPARE: &str = "/dra/prepare";
/// `POST` takes and gives the same as for [`PREPARE`].
pub(crate) const UNPREPARE: &str = "/dra/unprepare";
/// `GET` gives [`Volumes`](super::volumes::Volumes).
pub(crate) const VOLUMES: &str = "/volumes";
/// `GET` gives one volume, or null.
pub(crate) const VOLUME: &str = "/volumes/named/{name}";
/// This and the next five take a [`Request`](super::volumes::Request) by `POST`. This one has
/// [`Settings`](super::volumes::Settings), and gives the volume.
pub(crate) const ADD_VOLUME: &str = "/volumes/add";
/// Has [`Mount`](super::volumes::Mount), and gives [`Mounted`](super::volumes::Mounted).
pub(crate) const MOUNT: &str = "/volumes/mount";
/// Has [`Unmount`](super::volumes::Unmount), and gives [`Unmounted`](super::volumes::Unmounted).
pub(crate) const UNMOUNT: &str = "/volumes/unmount";
/// Has [`Expand`](super::volumes::Expand), and gives the volume.
pub(crate) const EXPAND: &str = "/volumes/expand";
/// Gives [`Measured`](super::volumes::Measured).
pub(crate) const STATS: &str = "/volumes/stats";
/// Has [`Remove`](super::volumes::Remove), and gives [`Removed`](super::volumes::Removed).
pub(crate) const REMOVE_VOLUME: &str = "/volumes/remove";
/// `POST` takes a [`Request`](super::pods::Request), and gives the pod's
/// [`Volumes`](super::pods::Volumes).
pub(crate) const MOUNT_POD: &str = "/pods/mount";
/// `POST` takes the same, and gives [`Unmounted`](super::pods::Unmounted).
pub(crate) const UNMOUNT_POD: &str = "/pods/unmount";
/// `POST` takes the same, and gives a line for each volume that waits.
pub(crate) const POD_STEPS: &str = "/pods/steps";
/// `GET` gives an empty answer, which shows that the host is not stuck.
pub(crate) const PING: &str = "/ping";
