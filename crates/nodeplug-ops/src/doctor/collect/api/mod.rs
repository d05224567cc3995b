//! Reads a pod, a node, and the plugins that they depend on from the API server.
//!
//! | Module | Job |
//! | --- | --- |
//! | `pod`, `volume` | Read a pod, and the claims and volumes that it references |
//! | `node` | Reads a node, its pods, and the events and logs of its plugin pods |
//! | `installed` | Reads the DaemonSets and the CSIDrivers |
//! | `plugin_spec`, `log` | Interpret a plugin's pod spec and its log |
//! | `context` | Determines which DaemonSet and which pod run each plugin |

mod context;
mod installed;
mod log;
mod node;
mod plugin_spec;
mod pod;
mod volume;

pub(crate) use context::{NodeContext, Workload, has_name};
pub(crate) use installed::Installed;
pub(crate) use log::{Log, RegistrationState};
pub(crate) use node::NodeFacts;
pub(crate) use plugin_spec::{Kind, Location, PluginSpec, REGISTRATION_PATH, Role};
pub(crate) use pod::{DraClaim, PodFacts};
pub(crate) use volume::{Backend, ClaimFacts, CsiVolume, VolumeFacts};

use super::objects::{Event, Metadata};
use super::reader::{Read, Reader, encode};

async fn read_events(reader: &Reader<'_>, object: &Metadata) -> Read<Vec<Event>> {
    let namespace = encode(&object.namespace);
    let selector = encode(&format!("involvedObject.uid={}", object.uid));
    let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector={selector}");
    reader
        .list(&format!("the events of {}", object.namespace), &path)
        .await
}
