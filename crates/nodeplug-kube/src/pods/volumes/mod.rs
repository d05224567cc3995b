//! Mounts and unmounts a pod's volumes, with the same driver requests and paths as the kubelet.
//!
//! A CSI volume is resolved in `source`. Then `csi::mount` marks the volume as in use, waits until
//! it is attached, mounts it through the volume manager, and applies the pod's `fsGroup`.
//!
//! | Module | Purpose |
//! | --- | --- |
//! | `mount`, `unmount`, `results` | Mount or unmount all of a pod's volumes, and report results |
//! | `job` | The context for mounting one volume |
//! | `source` | Resolves a pod's volume to its PersistentVolume and its plugin |
//! | `csi`, `csi_request` | The steps of a CSI mount, and the request for the volume manager |
//! | `flex` | Calls a Flexvolume driver |
//! | `fallback` | Mounts or unmounts directly when a Flexvolume driver does not support a call |
//! | `leftover_calls` | Finds Flexvolume calls that are still running after the host was killed |
//! | `in_use`, `attachment` | The Node's `volumesInUse`, and the wait for attachment |
//! | `ownership` | Applies the pod's `fsGroup` |
//! | `container_mounts`, `sub_path` | Resolve a container's `volumeMounts`, and mount each `subPath` |
//! | `monitored`, `monitor` | The mounted CSI volumes, and the schedule of their periodic checks |
//! | `expansion`, `resize_status` | Expand a volume whose claim has been resized, and update the claim |
//! | `stats` | Measures a volume's usage and condition |
//! | `existing` | Describes a mount that the agent hands over |
//! | `cleanup` | Removes a pod's empty directories |
//! | `paths` | The kubelet's directories and names |
//! | `republishing` | Stops republishing a volume that is unmounted but still in the pod's record |
//! | `background` | Background tasks, such as republishing and unmount retries |

mod attachment;
mod background;
mod cleanup;
mod container_mounts;
mod csi;
mod csi_request;
mod existing;
mod expansion;
mod fallback;
mod flex;
mod in_use;
mod job;
mod leftover_calls;
mod monitor;
mod monitored;
mod mount;
mod ownership;
mod paths;
mod republishing;
mod resize_status;
mod results;
mod source;
mod stats;
mod sub_path;
mod unmount;

pub(super) use background::run_background_tasks;
pub(super) use cleanup::remove_stale_directories;
pub(super) use container_mounts::ContainerRequest;
pub use container_mounts::{ContainerMount, ContainerSettings};
pub use existing::ExistingMount;
pub(super) use in_use::InUseState;
pub(super) use monitor::Check;
pub(super) use monitored::MonitoredVolumes;
pub(super) use mount::{adopt, mount};
pub use paths::attachment_name;
pub use results::{FailedVolume, MountedVolume, Volumes};
pub(super) use stats::measure_pod;
pub(super) use sub_path::find_pods as find_pods_with_sub_paths;
pub(super) use unmount::{pod_uids_with_mounts, unmount};
