//! The routes of the control API. If the host refuses a `POST`, the response body is the reason as
//! text.

/// `GET` returns a [`Status`](super::status::Status).
pub(crate) const STATUS: &str = "/status";
/// `GET` streams one status per line: one immediately, and one after each batch of changes.
pub(crate) const WATCH_STATUS: &str = "/status/watch";
/// `GET` returns an [`Inventory`](super::devices::Inventory).
pub(crate) const DEVICES: &str = "/devices";
/// `POST` takes an [`AllocateRequest`](super::devices::AllocateRequest), and returns
/// [`Allocated`](super::devices::Allocated).
pub(crate) const ALLOCATE: &str = "/devices/allocate";
/// `POST` takes the name of an owner, and returns [`Released`](super::devices::Released).
pub(crate) const RELEASE: &str = "/devices/release";
/// `POST` takes [`Claims`](super::dra::Claims), and returns them with their results.
pub(crate) const PREPARE: &str = "/dra/prepare";
/// `POST` takes and returns the same types as [`PREPARE`].
pub(crate) const UNPREPARE: &str = "/dra/unprepare";
/// `GET` returns [`Volumes`](super::volumes::Volumes). `POST` takes a
/// [`ListRequest`](super::volumes::ListRequest), and returns the same type.
pub(crate) const VOLUMES: &str = "/volumes";
/// `GET` returns one volume, or null.
pub(crate) const VOLUME_BY_NAME: &str = "/volumes/named/{name}";
/// This route and the next ten take a [`Request`](super::volumes::Request) by `POST`. Here the
/// request contains [`Settings`](super::volumes::Settings), and the response is
/// [`Added`](super::volumes::Added).
pub(crate) const ADD_VOLUME: &str = "/volumes/add";
/// Takes [`Mount`](super::volumes::Mount), and returns [`Mounted`](super::volumes::Mounted).
pub(crate) const MOUNT: &str = "/volumes/mount";
/// Takes [`Unmount`](super::volumes::Unmount), and returns
/// [`Unmounted`](super::volumes::Unmounted).
pub(crate) const UNMOUNT: &str = "/volumes/unmount";
/// Takes [`Expand`](super::volumes::Expand), and returns the volume.
pub(crate) const EXPAND: &str = "/volumes/expand";
/// Returns [`VolumeStats`](super::volumes::VolumeStats).
pub(crate) const STATS: &str = "/volumes/stats";
/// Takes [`Remove`](super::volumes::Remove), and returns [`Removed`](super::volumes::Removed).
pub(crate) const REMOVE_VOLUME: &str = "/volumes/remove";
/// Returns [`Inspected`](super::volumes::Inspected).
pub(crate) const INSPECT: &str = "/volumes/inspect";
/// Takes [`Update`](super::volumes::Update), and returns the volume.
pub(crate) const UPDATE_VOLUME: &str = "/volumes/update";
/// Takes [`Create`](super::snapshots::Create), and returns [`Created`](super::snapshots::Created).
pub(crate) const CREATE_SNAPSHOT: &str = "/snapshots/create";
/// Takes [`Import`](super::snapshots::Import), and returns the snapshot.
pub(crate) const IMPORT_SNAPSHOT: &str = "/snapshots/import";
/// Takes and returns the same types as [`REMOVE_VOLUME`].
pub(crate) const REMOVE_SNAPSHOT: &str = "/snapshots/remove";
/// `POST` takes a [`ListRequest`](super::volumes::ListRequest), and returns
/// [`Snapshots`](super::snapshots::Snapshots).
pub(crate) const SNAPSHOTS: &str = "/snapshots";
/// `POST` takes a [`Request`](super::pods::Request), and returns the pod's
/// [`Volumes`](super::pods::Volumes).
pub(crate) const MOUNT_POD: &str = "/pods/mount";
/// `POST` takes the same request as [`MOUNT_POD`], and returns
/// [`Unmounted`](super::pods::Unmounted).
pub(crate) const UNMOUNT_POD: &str = "/pods/unmount";
/// `POST` takes the same request as [`MOUNT_POD`], and returns a line for each of the pod's volumes
/// that is waiting. The line names the step that the volume is waiting for.
pub(crate) const POD_STEPS: &str = "/pods/steps";
/// `GET` returns an empty response, which shows that the host is not stuck.
pub(crate) const PING: &str = "/ping";
