//! A pod's volumes, with the kubelet's requests and paths.
//!
//! | File | Job |
//! | --- | --- |
//! | `mount`, `unmount`, `results` | All volumes of one pod |
//! | `job` | What the work on one of them shares |
//! | `source` | From a volume in the pod to its PersistentVolume and its plugin |
//! | `csi`, `flex`, `fallback` | The calls of each plugin, and what a Flexvolume driver leaves to us |
//! | `orphans` | A Flexvolume call that has outlived a killed host |
//! | `in_use`, `attachment` | The Node's `volumesInUse`, and the wait for the controller |
//! | `ownership` | `fsGroup` |
//! | `cleanup` | Removes a pod's empty directories |
//! | `paths` | The kubelet's directories and names |
//! | `upkeep` | What goes on with no request |

mod attachment;
mod cleanup;
mod csi;
mod fallback;
mod flex;
mod in_use;
mod job;
mod mount;
mod orphans;
mod ownership;
mod paths;
mod results;
mod source;
mod unmount;
mod upkeep;

pub(super) use cleanup::remove_stale_directories;
pub(super) use in_use::InUseState;
pub(super) use mount::mount;
pub use paths::attachment_name;
pub use results::{FailedVolume, MountedVolume, Volumes};
pub(super) use unmount::{uids, unmount};
pub(super) use upkeep::look_after;
