//! An allocation that another plugin host has made.

use std::collections::BTreeSet;

use nodeplug_wire::names::check_resource_name;
use nodeplug_wire::proto::device::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};

use super::allocation::Allocation;
use super::error::Error;
use super::request::Request;

/// The devices that a running container already has, for [`Manager::adopt`](super::Manager::adopt).
///
/// Add everything that the plugin returned from `Allocate`. The container gets exactly these settings
/// when it restarts.
///
/// ```no_run
/// use nodeplug::device::{Error, ExistingAllocation, Manager};
///
/// # async fn example(devices: Manager) -> Result<(), Error> {
/// let gpu = ExistingAllocation::new("example.com/gpu", ["gpu-0"])
///     .env("VISIBLE_DEVICES", "gpu-0")
///     .device_node("/dev/gpu0", "/dev/gpu0", "rw");
/// devices.adopt("job-1", gpu, &[]).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct ExistingAllocation {
    resource: String,
    device_ids: Vec<String>,
    reply: ContainerAllocateResponse,
    pre_start_required: bool,
}

impl ExistingAllocation {
    /// Describes an allocation of these devices of a resource.
    pub fn new(
        resource: impl Into<String>,
        device_ids: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            resource: resource.into(),
            device_ids: device_ids.into_iter().map(Into::into).collect(),
            reply: ContainerAllocateResponse::default(),
            pre_start_required: false,
        }
    }

    /// The resource's name.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The devices' IDs.
    pub fn device_ids(&self) -> &[String] {
        &self.device_ids
    }

    /// Adds an environment variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.reply.envs.insert(name.into(), value.into());
        self
    }

    /// Adds a path to mount into the container.
    pub fn mount(
        mut self,
        host_path: impl Into<String>,
        container_path: impl Into<String>,
        read_only: bool,
    ) -> Self {
        self.reply.mounts.push(Mount {
            container_path: container_path.into(),
            host_path: host_path.into(),
            read_only,
        });
        self
    }

    /// Adds a device node. `permissions` is a combination of the letters `r`, `w` and `m`.
    pub fn device_node(
        mut self,
        host_path: impl Into<String>,
        container_path: impl Into<String>,
        permissions: impl Into<String>,
    ) -> Self {
        self.reply.devices.push(DeviceSpec {
            container_path: container_path.into(),
            host_path: host_path.into(),
            permissions: permissions.into(),
        });
        self
    }

    /// Adds an annotation for the container runtime.
    pub fn annotation(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.reply.annotations.insert(key.into(), value.into());
        self
    }

    /// Adds the fully qualified name of a CDI device.
    pub fn cdi_device(mut self, name: impl Into<String>) -> Self {
        self.reply.cdi_devices.push(CdiDevice { name: name.into() });
        self
    }

    /// Sets whether the plugin requires `PreStartContainer`. This matters only while the plugin is
    /// absent: [`Manager::pre_start`](super::Manager::pre_start) then fails if it is set.
    pub fn pre_start_required(mut self, is_required: bool) -> Self {
        self.pre_start_required = is_required;
        self
    }

    /// Validates the allocation, and returns it with the request that reserves its devices.
    pub(super) fn for_owner(
        self,
        owner: &str,
        reused_owners: &[String],
    ) -> Result<(Request, Allocation), Error> {
        let mut request = Request::new(&self.resource, owner, self.device_ids.len());
        request.reused_owners = reused_owners.to_vec();
        request.validate()?;
        // The allocation file could not be read again if it had either of these.
        if check_resource_name(&self.resource).is_err() {
            return Err(Error::InvalidRequest(
                "a resource's name must have a domain, as in example.com/gpu",
            ));
        }
        if BTreeSet::from_iter(&self.device_ids).len() < self.device_ids.len() {
            return Err(Error::InvalidRequest("a device ID is listed twice"));
        }
        let allocation = Allocation {
            pre_start_required: self.pre_start_required,
            ..Allocation::new(&self.resource, owner, self.device_ids, self.reply)
        };
        Ok((request, allocation))
    }
}
