//! What the author of a device plugin writes, and the values that it deals in.

use std::path::Path;

use nodeplug_wire::proto::device as proto;

use crate::failure::Failure;

/// Says what a container needs in order to use its devices.
///
/// Write each method as an `async fn`. Its future is dropped if the kubelet gives the call up.
pub trait Plugin: Send + Sync + 'static {
    /// Set this to have [`pre_start`](Self::pre_start) called. A container with these devices can
    /// then start only while the plugin runs.
    const NEEDS_PRE_START: bool = false;

    /// Gives one container the devices with these IDs. A failure fails its pod for good.
    ///
    /// No call follows when the container ends, so the same devices may simply be asked for again.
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

    /// Makes the devices ready before each start of their container, within 30 s. It is called only
    /// if [`NEEDS_PRE_START`](Self::NEEDS_PRE_START) is set.
    fn pre_start(&self, ids: Vec<String>) -> impl Future<Output = Result<(), Failure>> + Send {
        drop(ids);
        async { Ok(()) }
    }
}

/// One unit of the resource, which at most one container has at a time.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Device(pub(super) proto::Device);

impl Device {
    /// A device that containers may be given.
    pub fn healthy(id: impl Into<String>) -> Self {
        Self::new(id.into(), proto::HEALTHY)
    }

    /// A device that counts for the node's capacity, but is given to no new container.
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

    /// Adds a NUMA node that it is near to.
    pub fn numa_node(mut self, id: i64) -> Self {
        let topology = self.0.topology.get_or_insert_default();
        topology.nodes.push(proto::NumaNode { id });
        self
    }

    /// The ID by which the kubelet asks for it.
    pub fn id(&self) -> &str {
        &self.0.id
    }
}

/// What a container gets with its devices. It is empty at first.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Allocation(pub(super) proto::ContainerAllocateResponse);

impl Allocation {
    /// Nothing, so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a device file of the host. `permissions` has letters from `rwm`.
    pub fn device_file(
        mut self,
        host_path: impl AsRef<Path>,
        container_path: impl AsRef<Path>,
        permissions: &str,
    ) -> Self {
        self.0.devices.push(proto::DeviceSpec {
            container_path: text_of(container_path),
            host_path: text_of(host_path),
            permissions: permissions.into(),
        });
        self
    }

    /// Adds a file or a directory of the host, which the container may write to.
    pub fn mount(self, host_path: impl AsRef<Path>, container_path: impl AsRef<Path>) -> Self {
        self.with_mount(text_of(host_path), text_of(container_path), false)
    }

    /// Adds a file or a directory of the host, such as a library, which the container only reads.
    pub fn read_only_mount(
        self,
        host_path: impl AsRef<Path>,
        container_path: impl AsRef<Path>,
    ) -> Self {
        self.with_mount(text_of(host_path), text_of(container_path), true)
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

    /// Adds a CDI device by its full name, such as `example.com/gpu=0`. Kubelets before 1.28 ignore
    /// these.
    pub fn cdi_device(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.0.cdi_devices.push(proto::CdiDevice { name });
        self
    }
}

fn text_of(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}

/// The kubelet's question of which devices one container should get.
#[derive(Debug, Clone)]
pub struct Preference(pub(super) proto::ContainerPreferredAllocationRequest);

impl Preference {
    /// The IDs to choose from.
    pub fn available(&self) -> &[String] {
        &self.0.available_device_ids
    }

    /// Those of them that are chosen already, and belong in the answer.
    pub fn must_include(&self) -> &[String] {
        &self.0.must_include_device_ids
    }

    /// How many IDs the answer should have in all.
    pub fn count(&self) -> usize {
        usize::try_from(self.0.allocation_size).unwrap_or(0)
    }
}
