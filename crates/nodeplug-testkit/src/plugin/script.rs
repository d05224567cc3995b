//! What a scripted plugin answers, and what it has been told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use nodeplug_wire::proto::{csi, device, registration};
use tonic::Status;

use super::storage::Storage;

/// The answers of a [`Fake`](crate::Fake), and its record of the calls.
///
/// Methods go by their names in the protocol, such as `GetInfo`.
///
/// ```
/// use nodeplug_testkit::Script;
///
/// let script = Script::csi("csi.example.com")
///     .max_volumes(8)
///     .hanging("NodeGetInfo")
///     .with(|script| script.info.supported_versions.push("0.3.0".into()));
/// assert_eq!(script.info.r#type, "CSIPlugin");
/// ```
#[derive(Debug, Clone, Default)]
pub struct Script {
    /// The answer to `GetInfo`.
    pub info: registration::PluginInfo,
    /// The answer to `NodeGetInfo`.
    pub node: csi::NodeGetInfoResponse,
    /// What a CSI driver does with volumes.
    pub storage: Storage,
    /// What `ListAndWatch` sends, at once and after each change.
    pub devices: Vec<device::Device>,
    /// The answer to `GetDevicePluginOptions`.
    pub options: device::DevicePluginOptions,
    /// The IDs in the answer to `GetPreferredAllocation`.
    pub preferred: Vec<String>,
    /// What each `GetPreferredAllocation` has asked.
    pub preference_requests: Vec<device::ContainerPreferredAllocationRequest>,
    /// The answer to `Allocate`. Its variables are replaced by `IDS`, which lists the devices.
    pub allocation: device::ContainerAllocateResponse,
    /// A DRA driver gives each claim a device for each of these requests.
    pub claim_requests: Vec<&'static str>,
    /// Whether to serve as a stock tonic server does, which Go clients cannot call.
    pub stock_tonic: bool,
    /// How long every call takes.
    pub delay: Duration,
    /// Changing this number ends the open streams of `ListAndWatch`.
    pub stream: u32,
    /// Methods that do not answer while they are listed here.
    pub hanging: BTreeSet<&'static str>,
    /// Methods that answer with an error.
    pub failing: BTreeMap<&'static str, Status>,
    /// The methods called so far, in order, with those that have not answered yet.
    pub calls: Vec<&'static str>,
    /// When the first `NotifyRegistrationStatus` arrived.
    pub first_notice_at: Option<Instant>,
    /// What each `NotifyRegistrationStatus` said.
    pub notices: Vec<registration::RegistrationStatus>,
}

impl Script {
    /// A plugin of any type that supports one version. Its socket is its endpoint too.
    pub fn new(kind: &str, name: &str, version: &str) -> Self {
        let info = registration::PluginInfo {
            r#type: kind.into(),
            name: name.into(),
            endpoint: String::new(),
            supported_versions: vec![version.into()],
        };
        let node = csi::NodeGetInfoResponse {
            node_id: "node-1".into(),
            ..Default::default()
        };
        Self {
            info,
            node,
            ..Self::default()
        }
    }

    /// A CSI driver that calls its node `node-1`.
    pub fn csi(name: &str) -> Self {
        Self::new("CSIPlugin", name, "1.0.0")
    }

    /// A device plugin that has no devices.
    pub fn device(name: &str) -> Self {
        Self::new("DevicePlugin", name, "v1beta1")
    }

    /// A DRA driver. It fails to prepare a claim named `bad`, and leaves one named `forgotten` out
    /// of its answer.
    pub fn dra(name: &str) -> Self {
        Self::new("DRAPlugin", name, "v1beta1.DRAPlugin")
    }

    /// Makes any change for which there is no method.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Keeps a method from answering.
    pub fn hanging(mut self, method: &'static str) -> Self {
        self.hanging.insert(method);
        self
    }

    /// Makes a method answer with an error.
    pub fn failing(mut self, method: &'static str, status: Status) -> Self {
        self.failing.insert(method, status);
        self
    }

    /// Names an endpoint in `GetInfo`. This does not serve it.
    pub fn endpoint(mut self, path: impl AsRef<Path>) -> Self {
        self.info.endpoint = path.as_ref().to_str().unwrap().into();
        self
    }

    /// Sets what a CSI driver calls its node.
    pub fn node_id(mut self, id: &str) -> Self {
        self.node.node_id = id.into();
        self
    }

    /// Adds a segment to a CSI driver's topology.
    pub fn topology(mut self, key: &str, value: &str) -> Self {
        let topology = self.node.accessible_topology.get_or_insert_default();
        topology.segments.insert(key.into(), value.into());
        self
    }

    /// Sets what a CSI driver does with volumes.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    /// Sets how many volumes a CSI driver's node can hold.
    pub fn max_volumes(mut self, count: i64) -> Self {
        self.node.max_volumes_per_node = count;
        self
    }

    /// Gives a device plugin healthy devices named `0`, `1` and so on.
    pub fn devices(mut self, count: usize) -> Self {
        let device = |index: usize| device::Device {
            id: index.to_string(),
            health: device::HEALTHY.into(),
            topology: None,
        };
        self.devices = (0..count).map(device).collect();
        self
    }
}
