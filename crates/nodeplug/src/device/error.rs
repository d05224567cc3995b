//! Why devices were not allocated or released.

use std::io;
use std::path::PathBuf;

use crate::plugin::CallError;

/// Why nothing was allocated or released.
///
/// ```
/// use nodeplug::CallErrorKind;
/// use nodeplug::device::Error;
///
/// fn is_worth_a_retry(error: &Error) -> bool {
///     match error {
///         Error::Awaited(_) | Error::Offline(_) => true,
///         Error::Call { source, .. } => source.kind() != CallErrorKind::Refused,
///         _ => false,
///     }
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The owner's name or the count makes no sense.
    #[error("{0}")]
    InvalidRequest(&'static str),
    /// No plugin has offered this resource.
    #[error("no plugin offers {0:?}; check the name, and that its plugin is registered")]
    UnknownResource(String),
    /// The resource's plugin has not reported yet.
    /// [`Manager::wait_for`](super::Manager::wait_for) waits for it.
    #[error("{0} is awaited: its plugin has not reported since the host started; wait for it")]
    Awaited(String),
    /// The resource's plugin is removed or unreachable.
    #[error("{0} is offline: its plugin is removed or unreachable; start it again")]
    Offline(String),
    /// Too few devices are healthy and free.
    #[error(
        "{resource} has {free} free devices, fewer than the {wanted} asked for; {}",
        remedy(*unhealthy, *owned)
    )]
    #[non_exhaustive]
    TooFew {
        /// The resource's name.
        resource: String,
        /// How many were asked for.
        wanted: usize,
        /// How many there are to be had.
        free: usize,
        /// How many have no owner, but are unhealthy.
        unhealthy: usize,
        /// How many have an owner.
        owned: usize,
    },
    /// The owner has another number of this resource's devices already.
    #[error("{owner} has {held} of {resource} already; ask for that number, or release them first")]
    #[non_exhaustive]
    CountDiffers {
        /// The resource's name.
        resource: String,
        /// The owner's name.
        owner: String,
        /// How many it has.
        held: usize,
    },
    /// A call to the plugin failed or hung, for this reason.
    /// [`Manager::allocate`](super::Manager::allocate) gives this in place of [`Call`](Self::Call).
    #[error("{0}; the devices stay free")]
    Plugin(String),
    /// A call to the plugin failed or hung. [`Manager::allocate`](super::Manager::allocate) does
    /// not give this.
    #[error("a call to the plugin of {resource} failed, so the devices stay free")]
    #[non_exhaustive]
    Call {
        /// The resource's name.
        resource: String,
        /// Which call it was, and how it failed.
        source: CallError,
    },
    /// `PreStartContainer` failed or hung in [`Manager::pre_start`](super::Manager::pre_start).
    #[error("the plugin of {resource} has not readied its devices, so do not start the container")]
    #[non_exhaustive]
    PreStart {
        /// The resource's name.
        resource: String,
        /// How the call failed.
        source: CallError,
    },
    /// The allocation file is damaged, unreadable, of a newer format, or in conflict with what the
    /// manager holds. The text names the file, and says what to do.
    #[error("{0}")]
    UnusableFile(String),
    /// The allocation file could not be written.
    #[error("cannot write {}; make room or fix the disk", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// The runtime is shutting down. The request may have taken effect; repeating it is safe.
    #[error("the host is stopping; ask again once it is back")]
    Stopping,
}

fn remedy(unhealthy: usize, owned: usize) -> String {
    let mend = "the plugin calls them unhealthy, so see its log";
    match (unhealthy, owned) {
        (0, 0) => "ask for fewer".into(),
        (0, _) => "release some, or ask for fewer".into(),
        (_, 0) => format!("{unhealthy} cannot be had: {mend}"),
        (_, _) => {
            format!("{unhealthy} cannot be had: {mend}, or release some of the {owned} in use")
        }
    }
}
