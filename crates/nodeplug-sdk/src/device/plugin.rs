//! The trait that a device plugin implements, and its argument and result types.

use std::path::Path;

use nodeplug_wire::proto::device as proto;

use crate::failure::Failure;

/// A device plugin, which tells the kubelet what a container needs in order to use its devices.
///
/// Write each method as an `async fn`. The future is dropped if the kubelet cancels the call.
pub trait Plugin: Send + Sync + 'static {
    /// Set this to have the kubelet call [`pre_start`](Self::pre_start). A container with these
    /// devices can then start only while the plugin is running.
    const NEEDS_PRE_START: bool = false;

    /// Allocates the devices with these IDs to one container. An error fails the pod permanently.
    ///
    /// The kubelet makes no call when the container exits, so the plugin can be asked to allocate
    /// the same devices again with no release in between.
    fn allocate(
        &self,
        ids: Vec<String>,
    ) -> impl Future<Output = Result<Allocation, Failure>> + Send;

    /// Chooses the devices for a container. By default the kubelet chooses.
    fn prefer(
        &self,
        preference: Preference,
    ) -> impl Future<Output = Result<Vec<String>, Failure>> + Send {
        drop(preference);
        async { Ok(Vec::new()) }
    }

    /// Prepares the devices before each start of their container, and must finish within 30 s. It
    /// is called only if [`NEEDS_PRE_START`](Self::NEEDS_PRE_START) is set.
    fn pre_start(&self, ids: Vec<String>) -> impl Future<Output = Result<(), Failure>> + Send {
        drop(ids);
        async { Ok(()) }
    }
}

/// One unit of the resource. It is allocated to at most one container at a time.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Device(pub(super) proto::Device);

impl Device {
    /// Creates a device that can be allocated to containers.
    pub fn healthy(id: impl Into<String>) -> Self {
        Self::new(id.into(), proto::HEALTHY)
    }

    /// Creates a device that counts towards the node's capacity, but is not allocated to new
    /// containers.
    pub fn unhealthy(id: impl Into<String>) -> Self {
        Self::new(id.into(), proto::UNHEALTHY)
    }

    fn new(id: String, health: &str) -> Self {
        Self(proto::Device {
            id,
            health: health.into(),
            topology: None,
        })
    }

    /// Adds a NUMA node that the device is local to.
    pub fn numa_node(mut self, id: i64) -> Self {
        let topology = self.0.topology.get_or_insert_default();
        topology.nodes.push(proto::NumaNode { id });
        self
    }

    /// Returns the ID by which the kubelet requests the device.
    pub fn id(&self) -> &str {
        &self.0.id
    }
}

/// The device files, mounts, environment variables and other settings that a container receives
/// with its devices.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Allocation(pub(super) proto::ContainerAllocateResponse);

impl Allocation {
    /// Creates an empty allocation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a device file from the host. `permissions` is a combination of `r`, `w` and `m`.
    pub fn device_file(
        mut self,
        host_path: impl AsRef<Path>,
        container_path: impl AsRef<Path>,
        permissions: &str,
    ) -> Self {
        self.0.devices.push(proto::DeviceSpec {
            container_path: path_to_string(container_path),
            host_path: path_to_string(host_path),
            permissions: permissions.into(),
        });
        self
    }

    /// Mounts a host file or directory read-write.
    pub fn mount(self, host_path: impl AsRef<Path>, container_path: impl AsRef<Path>) -> Self {
        self.with_mount(
            path_to_string(host_path),
            path_to_string(container_path),
            false,
        )
    }

    /// Mounts a host file or directory read-only, for example a library.
    pub fn read_only_mount(
        self,
        host_path: impl AsRef<Path>,
        container_path: impl AsRef<Path>,
    ) -> Self {
        self.with_mount(
            path_to_string(host_path),
            path_to_string(container_path),
            true,
        )
    }

    fn with_mount(mut self, host_path: String, container_path: String, read_only: bool) -> Self {
        self.0.mounts.push(proto::Mount {
            container_path,
            host_path,
            read_only,
        });
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.envs.insert(name.into(), value.into());
        self
    }

    /// Sets an annotation, which the container runtime reads.
    pub fn annotation(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.annotations.insert(key.into(), value.into());
        self
    }

    /// Adds a Container Device Interface (CDI) device by its full name, such as
    /// `example.com/gpu=0`. Kubelets before 1.28 ignore CDI devices.
    pub fn cdi_device(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.0.cdi_devices.push(proto::CdiDevice { name });
        self
    }
}

fn path_to_string(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}

/// The kubelet's request for the preferred devices of one container.
#[derive(Debug, Clone)]
pub struct Preference(pub(super) proto::ContainerPreferredAllocationRequest);

impl Preference {
    /// Returns the device IDs to choose from.
    pub fn available(&self) -> &[String] {
        &self.0.available_device_ids
    }

    /// Returns the IDs that are already chosen and must be in the response.
    pub fn must_include(&self) -> &[String] {
        &self.0.must_include_device_ids
    }

    /// Returns the total number of IDs that the response should have.
    pub fn count(&self) -> usize {
        usize::try_from(self.0.allocation_size).unwrap_or(0)
    }
}
