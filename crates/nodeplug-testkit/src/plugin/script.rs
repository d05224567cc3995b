//! The replies of a scripted plugin, and the calls that it has received.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use nodeplug_wire::proto::{csi, device, dra, registration};
use tonic::Status;

use super::storage::Storage;

/// The replies of a [`FakePlugin`](crate::FakePlugin), and its record of the calls received.
///
/// Methods are identified by their protocol names, such as `GetInfo`.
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
    /// The reply to `GetInfo`.
    pub info: registration::PluginInfo,
    /// The reply to `NodeGetInfo`.
    pub node_info: csi::NodeGetInfoResponse,
    /// The volume capabilities and the volume state of a CSI driver.
    pub storage: Storage,
    /// The devices that `ListAndWatch` sends, initially and after each change.
    pub devices: Vec<device::Device>,
    /// The reply to `GetDevicePluginOptions`.
    pub options: device::DevicePluginOptions,
    /// The IDs in the reply to `GetPreferredAllocation`.
    pub preferred_ids: Vec<String>,
    /// The requests of each `GetPreferredAllocation` so far.
    pub preference_requests: Vec<device::ContainerPreferredAllocationRequest>,
    /// The reply to `Allocate`. Its `envs` field is ignored: the plugin always returns a single
    /// variable, `IDS`, which lists the allocated devices.
    pub allocation: device::ContainerAllocateResponse,
    /// The names of the device requests in every ResourceClaim. A DRA driver's reply to
    /// `NodePrepareResources` has one device for each name.
    pub claim_request_names: Vec<&'static str>,
    /// The report that `NodeWatchResources` sends, initially and after each change. If it is `None`,
    /// the call returns UNIMPLEMENTED.
    pub dra_health: Option<Vec<dra::health::DeviceHealth>>,
    /// Whether to serve like an unmodified tonic server, without the listener's `:authority`
    /// adapter. The server then rejects the `:authority` header that Go clients send.
    pub is_stock_tonic: bool,
    /// How long every call takes.
    pub delay: Duration,
    /// Changing this number ends the open streams of `ListAndWatch` and `NodeWatchResources`.
    pub stream_generation: u32,
    /// Methods that hang for as long as they are listed here.
    pub hanging: BTreeSet<&'static str>,
    /// Methods that return an error.
    pub failing: BTreeMap<&'static str, Status>,
    /// The methods called so far, in order, including calls that have not returned yet.
    pub calls: Vec<&'static str>,
    /// When the first `NotifyRegistrationStatus` arrived.
    pub first_notification_at: Option<Instant>,
    /// The request of each `NotifyRegistrationStatus` so far.
    pub notifications: Vec<registration::RegistrationStatus>,
}

impl Script {
    /// Creates a plugin of any type that supports one version. Its registration socket is also its
    /// endpoint.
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
            node_info: node,
            ..Self::default()
        }
    }

    /// Creates a CSI driver with the node ID `node-1`.
    pub fn csi(name: &str) -> Self {
        Self::new("CSIPlugin", name, "1.0.0")
    }

    /// Creates a device plugin with no devices.
    pub fn device(name: &str) -> Self {
        Self::new("DevicePlugin", name, "v1beta1")
    }

    /// Creates a DRA driver. It returns an error for a ResourceClaim named `bad`, and omits a
    /// ResourceClaim named `forgotten` from its reply.
    pub fn dra(name: &str) -> Self {
        Self::new("DRAPlugin", name, "v1beta1.DRAPlugin")
    }

    /// Applies an arbitrary change, for fields that have no setter.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Makes a method hang.
    pub fn hanging(mut self, method: &'static str) -> Self {
        self.hanging.insert(method);
        self
    }

    /// Makes a method return an error.
    pub fn failing(mut self, method: &'static str, status: Status) -> Self {
        self.failing.insert(method, status);
        self
    }

    /// Sets the endpoint that `GetInfo` reports. This does not serve that endpoint.
    pub fn endpoint(mut self, path: impl AsRef<Path>) -> Self {
        self.info.endpoint = path.as_ref().to_str().unwrap().into();
        self
    }

    /// Sets a CSI driver's node ID.
    pub fn node_id(mut self, id: &str) -> Self {
        self.node_info.node_id = id.into();
        self
    }

    /// Adds a segment to a CSI driver's topology.
    pub fn topology(mut self, key: &str, value: &str) -> Self {
        let topology = self.node_info.accessible_topology.get_or_insert_default();
        topology.segments.insert(key.into(), value.into());
        self
    }

    /// Sets a CSI driver's volume capabilities and volume state.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    /// Sets the `max_volumes_per_node` that a CSI driver reports.
    pub fn max_volumes(mut self, count: i64) -> Self {
        self.node_info.max_volumes_per_node = count;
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
