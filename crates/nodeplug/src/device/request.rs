//! The parameters of an allocation request.

use std::collections::HashSet;

use super::error::Error;
use super::resource::Device;

/// The maximum length of an owner's name, in bytes.
const MAX_OWNER_LEN: usize = 1024;

/// A request for devices, with options that influence which devices are chosen. Pass it to
/// [`Manager::allocate_with`](super::Manager::allocate_with).
///
/// ```no_run
/// use nodeplug::device::{Error, Manager, Request};
///
/// # async fn example(devices: Manager) -> Result<(), Error> {
/// let request = Request::new("example.com/gpu", "pod-1/main", 2)
///     .reuse("pod-1/init")
///     .numa_nodes([0])
///     .defer_pre_start();
/// devices.allocate_with(request).await?;
///
/// // Before each start of the container:
/// devices.pre_start("pod-1/main").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Request {
    pub(super) resource: String,
    pub(super) owner: String,
    pub(super) count: usize,
    pub(super) numa_nodes: Vec<i64>,
    allowed_ids: Option<HashSet<String>>,
    pub(super) reused_owners: Vec<String>,
    pub(super) defers_pre_start: bool,
}

impl Request {
    /// Creates a request for any `count` devices of a resource. `owner` is a name of your choice.
    pub fn new(resource: impl Into<String>, owner: impl Into<String>, count: usize) -> Self {
        Self {
            resource: resource.into(),
            owner: owner.into(),
            count,
            numa_nodes: Vec::new(),
            allowed_ids: None,
            reused_owners: Vec::new(),
            defers_pre_start: false,
        }
    }

    /// The name of the requested resource.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// Prefers devices on these NUMA nodes. If there are too few, other devices make up the count.
    pub fn numa_nodes(mut self, nodes: impl IntoIterator<Item = i64>) -> Self {
        self.numa_nodes = nodes.into_iter().collect();
        self
    }

    /// Restricts the choice to these devices. The request fails if too few of them are free.
    pub fn only(mut self, device_ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allowed_ids = Some(device_ids.into_iter().map(Into::into).collect());
        self
    }

    /// Reuses the devices of `owner` before taking free ones. `owner` must never run at the same
    /// time as this request's owner. For example, it can be an init container of the same pod. Call
    /// this method once for each owner whose devices may be reused.
    ///
    /// A reused device belongs to both owners, and is free once both have been released. A device
    /// that a third owner also shares is reused only if that owner is named too.
    pub fn reuse(mut self, owner: impl Into<String>) -> Self {
        self.reused_owners.push(owner.into());
        self
    }

    /// Defers `PreStartContainer` until you call [`Manager::pre_start`](super::Manager::pre_start).
    /// By default it is called once, right after `Allocate`.
    pub fn defer_pre_start(mut self) -> Self {
        self.defers_pre_start = true;
        self
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let owner = &self.owner;
        if owner.is_empty() || owner.len() > MAX_OWNER_LEN || owner.contains(char::is_control) {
            return Err(Error::InvalidRequest(
                "an owner's name must be 1 to 1024 bytes long, with no control characters",
            ));
        }
        if self.count == 0 {
            return Err(Error::InvalidRequest("the count must be at least 1"));
        }
        Ok(())
    }

    pub(super) fn allows(&self, device: &Device) -> bool {
        match &self.allowed_ids {
            Some(ids) => ids.contains(device.id()),
            None => true,
        }
    }

    pub(super) fn is_on_preferred_numa_node(&self, device: &Device) -> bool {
        let mut nodes = device.numa_nodes().iter();
        nodes.any(|node| self.numa_nodes.contains(node))
    }
}
