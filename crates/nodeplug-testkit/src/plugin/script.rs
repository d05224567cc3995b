//! What a scripted plugin answers, and what it has been told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nodeplug_wire::proto::{csi, device, registration};
use tonic::Status;

#[derive(Debug, Clone, Default)]
pub struct Script {
    pub info: registration::PluginInfo,
    pub node: csi::NodeGetInfoResponse,
    pub devices: Vec<device::Device>,
    pub options: device::DevicePluginOptions,
    pub preferred: Vec<String>,
    /// The answer to `Allocate`, which also gets the variable `IDS`.
    pub allocation: device::ContainerAllocateResponse,
    /// Serve as a stock tonic server does, which Go clients cannot call.
    pub stock_tonic: bool,
    /// How long every call takes.
    pub delay: std::time::Duration,
    /// Raising this ends the open streams of device lists.
    pub stream: u32,
    /// Methods that do not answer while they are listed here.
    pub hanging: BTreeSet<&'static str>,
    pub failing: BTreeMap<&'static str, Status>,
    /// The methods called so far.
    pub calls: Vec<&'static str>,
    pub first_notice_at: Option<std::time::Instant>,
    pub notices: Vec<registration::RegistrationStatus>,
}

impl Script {
    pub fn new(kind: &str, name: &str, version: &str) -> Self {
        let info = registration::PluginInfo {
            r#type: kind.into(),
            name: name.into(),
            endpoint: String::new(),
            supported_versions: vec![version.into()],
        };
        Self {
            info,
            node: csi::NodeGetInfoResponse {
                node_id: "node-1".into(),
                ..Default::default()
            },
            ..Self::default()
        }
    }

    pub fn csi(name: &str) -> Self {
        Self::new("CSIPlugin", name, "1.0.0")
    }

    pub fn device(name: &str) -> Self {
        Self::new("DevicePlugin", name, "v1beta1")
    }

    pub fn dra(name: &str) -> Self {
        Self::new("DRAPlugin", name, "v1beta1.DRAPlugin")
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn hanging(self, method: &'static str) -> Self {
        self.with(|script| script.hanging.extend([method]))
    }

    pub fn failing(self, method: &'static str, status: Status) -> Self {
        self.with(|script| script.failing.extend([(method, status)]))
    }

    pub fn endpoint(self, path: impl AsRef<Path>) -> Self {
        self.with(|script| script.info.endpoint = path.as_ref().to_str().unwrap().into())
    }

    pub fn node_id(self, id: &str) -> Self {
        self.with(|script| script.node.node_id = id.into())
    }

    pub fn topology(self, key: &str, value: &str) -> Self {
        self.with(|s| {
            s.node
                .accessible_topology
                .get_or_insert_default()
                .segments
                .extend([(key.into(), value.into())])
        })
    }

    pub fn max_volumes(self, count: i64) -> Self {
        self.with(|script| script.node.max_volumes_per_node = count)
    }

    /// Healthy devices named `0`, `1` and so on.
    pub fn devices(self, count: usize) -> Self {
        let device = |index: usize| device::Device {
            id: index.to_string(),
            health: device::HEALTHY.into(),
            topology: None,
        };
        self.with(|script| script.devices = (0..count).map(device).collect())
    }
}
