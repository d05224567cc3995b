//! What the API server shows of a pod, of a node, and of the plugins that they depend on.
//!
//! | Module | Job |
//! | --- | --- |
//! | `pod`, `volume` | Read a pod, and the claims and volumes that it names |
//! | `node` | Reads a node, its pods, and the events and logs of the plugins among those |
//! | `installed` | Reads the DaemonSets and the CSIDrivers |
//! | `plugin_spec`, `log` | Understand a plugin's manifest, and its log |
//! | `scene` | Works out which DaemonSet and which pod are behind which plugin |

mod installed;
mod log;
mod node;
mod plugin_spec;
mod pod;
mod context;
mod volume;

pub(crate) use installed::Installed;
pub(crate) use log::{Log, Verdict};
pub(crate) use node::NodeFacts;
pub(crate) use plugin_spec::{Kind, Location, PluginSpec, REGISTRATION_PATH, Role};
pub(crate) use pod::{DraClaim, PodFacts};
pub(crate) use context::{Scene, Workload, has_name};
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
