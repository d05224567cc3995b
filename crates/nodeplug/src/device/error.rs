//! The errors of allocating and releasing devices.

use std::io;
use std::path::PathBuf;

use nodeplug_util::{Interrupted, disk};
use nodeplug_wire::ErrorKind;

use crate::plugin::CallError;

/// An error from allocating or releasing devices.
///
/// [`kind`](Self::kind) and [`should_retry`](Self::should_retry) are enough for most callers. Match
/// on a variant to read its details, such as the number of free devices.
///
/// ```
/// use nodeplug::device::Error;
///
/// fn report(error: &Error) {
///     match error {
///         Error::TooFew { free, .. } => println!("only {free} devices are free"),
///         _ if error.should_retry() => println!("waiting: {error}"),
///         _ => println!("giving up: {error}"),
///     }
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The owner's name or the count is invalid.
    #[error("{0}")]
    InvalidRequest(&'static str),
    /// No plugin has advertised this resource.
    #[error("no plugin offers {0:?}; check the name, and that its plugin is registered")]
    UnknownResource(String),
    /// The resource is known, but its plugin has not sent a device list yet.
    /// [`Manager::wait_for`](super::Manager::wait_for) waits until it has.
    #[error(
        "{0} is awaited: its plugin has not listed devices since the host started; wait for it"
    )]
    Awaited(String),
    /// The resource's plugin has been removed or is unreachable.
    #[error("{0} is offline: its plugin was removed or is unreachable; restart the plugin")]
    Offline(String),
    /// Too few devices are healthy and free.
    #[error(
        "{resource} has {free} free devices, fewer than the {wanted} requested; {}",
        too_few_devices_advice(*unhealthy, *owned)
    )]
    #[non_exhaustive]
    TooFew {
        /// The resource's name.
        resource: String,
        /// The number of devices requested.
        wanted: usize,
        /// The number of devices that are available to this request.
        free: usize,
        /// The number of devices that are unallocated but unhealthy.
        unhealthy: usize,
        /// The number of devices that are allocated or reserved.
        owned: usize,
    },
    /// The owner already has an allocation of this resource, with a different count.
    #[error("{owner} already has {held} of {resource}; request that count, or release them first")]
    #[non_exhaustive]
    CountDiffers {
        /// The resource's name.
        resource: String,
        /// The owner's name.
        owner: String,
        /// The number of devices that the owner has.
        held: usize,
    },
    /// [`Manager::adopt`](super::Manager::adopt) contradicts an existing allocation.
    #[error(
        "cannot adopt these devices of {resource} for {owner}: another owner has one of them, or this owner has different ones; release the allocation that is wrong"
    )]
    #[non_exhaustive]
    AdoptionConflict {
        /// The resource's name.
        resource: String,
        /// The owner's name.
        owner: String,
    },
    /// A call to the plugin failed or timed out.
    #[error("a call to the plugin of {resource} failed, so the devices stay free")]
    #[non_exhaustive]
    Call {
        /// The resource's name.
        resource: String,
        /// Which call it was, and how it failed.
        source: CallError,
    },
    /// `PreStartContainer` failed or timed out in
    /// [`Manager::pre_start`](super::Manager::pre_start).
    #[error("the plugin of {resource} failed to prepare its devices; do not start the container")]
    #[non_exhaustive]
    PreStart {
        /// The resource's name.
        resource: String,
        /// How the call failed.
        source: CallError,
    },
    /// The allocation file is damaged, unreadable, in a newer format, or in conflict with the
    /// manager's allocations. The message names the file and says how to fix it.
    #[error("{0}")]
    UnusableFile(String),
    /// The allocation file could not be written.
    #[error("cannot write {}; free some space or repair the disk", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// The runtime is shutting down. The request may have taken effect; repeating it is safe.
    #[error("the host is stopping; retry after it has restarted")]
    Stopping,
    /// The request panicked, which is a bug in nodeplug. It may have taken effect.
    #[error("{}", Interrupted::Panicked)]
    Panicked,
}

impl Error {
    /// Returns the kind of failure. For a failed call, this is the kind of its [`CallError`].
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::InvalidRequest(_) => ErrorKind::Invalid,
            Self::UnknownResource(_) | Self::Awaited(_) | Self::Offline(_) => ErrorKind::Absent,
            Self::TooFew { .. } => ErrorKind::Exhausted,
            Self::CountDiffers { .. } | Self::AdoptionConflict { .. } => ErrorKind::Conflict,
            Self::Call { source, .. } | Self::PreStart { source, .. } => source.kind(),
            Self::UnusableFile(_) | Self::Write(..) => ErrorKind::Disk,
            Self::Stopping | Self::Panicked => ErrorKind::Interrupted,
        }
    }

    /// Returns whether the failure is transient, so that the same request may succeed later without
    /// intervention.
    pub fn should_retry(&self) -> bool {
        match self {
            Self::Call { source, .. } | Self::PreStart { source, .. } => source.should_retry(),
            Self::Write(_, source) => disk::is_transient(source),
            _ => self.kind().is_transient(),
        }
    }
}

fn too_few_devices_advice(unhealthy: usize, owned: usize) -> String {
    let check_log = "check the plugin's log";
    match (unhealthy, owned) {
        (0, 0) => "request fewer".into(),
        (0, _) => "release some, or request fewer".into(),
        (_, 0) => format!("the plugin reports {unhealthy} as unhealthy; {check_log}"),
        (_, _) => format!(
            "the plugin reports {unhealthy} as unhealthy; {check_log}, \
             or release some of the {owned} in use"
        ),
    }
}
