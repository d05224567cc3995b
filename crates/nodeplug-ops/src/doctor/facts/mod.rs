//! The facts that the rules evaluate. They are plain data, and nothing here does I/O.
//!
//! | Module | Contents |
//! | --- | --- |
//! | `snapshot` | Everything that one examination has collected |
//! | `installed` | The DaemonSets and the CSIDrivers |
//! | `node` | A node's objects, its pods, and the events and logs of its plugin pods |
//! | `host` | What is visible only on the node: its kubelet, its sockets and its limits |
//! | `engines` | The volumes of `nodeplug run`, and the container engines that use them |
//! | `pod`, `volume`, `claim` | A pod, and the claims and volumes that it references |
//! | `group` | The pods, claims and volumes of a namespace, a cluster or one object |
//! | `controller` | The workload that provisions, attaches and resizes a driver's volumes |
//! | `stage` | The stage of its life that a pod has reached |
//! | `objects` | The fields of Kubernetes' objects that `doctor` uses |
//! | `plugin_spec`, `log` | What a plugin's pod spec and its log reveal about the plugin |
//! | `context` | Which DaemonSet and which pod run each plugin |

mod claim;
mod context;
pub(super) mod controller;
pub(super) mod engines;
pub(super) mod group;
pub(super) mod host;
mod installed;
mod log;
mod node;
pub(super) mod objects;
mod plugin_spec;
mod pod;
mod snapshot;
mod stage;
mod volume;

pub(crate) use claim::{
    ClaimFacts, ClaimSource, ClaimUser, NO_PROVISIONER, driver_of, migrated_plugin,
};
pub(crate) use context::{NodeContext, Workload, contains_whole_name};
pub(crate) use controller::{ControllerFacts, DriverController, Sidecar};
pub(crate) use installed::InstalledPlugins;
pub(crate) use log::{Log, RegistrationState, klog_age_seconds};
#[cfg(test)]
pub(crate) use node::csinode_with_drivers;
pub(crate) use node::{NodeFacts, listed_drivers};
pub(crate) use plugin_spec::{Location, PluginKind, PluginSpec, REGISTRATION_PATH_FLAG, Role};
pub(crate) use pod::{DraClaim, PodFacts};
pub(crate) use snapshot::{ReadFailure, ReadResult, Scope, Snapshot, UnreadFact};
pub(crate) use stage::{PodStage, Stage, is_failing, was_rejected};
pub(crate) use volume::{AttachmentFacts, Backend, CsiVolume, VolumeFacts};
