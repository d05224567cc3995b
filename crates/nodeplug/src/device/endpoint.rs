//! Makes the gRPC calls to one instance of a device plugin.

use nodeplug_util::FileId;
use nodeplug_wire::client::{Client, DeviceListStream};
use nodeplug_wire::proto::device::{DevicePluginOptions, ListAndWatchResponse};

use super::allocation::Allocation;
use super::error::Error;
use super::request::Request;
use crate::plugin::{CallError, Plugin};

/// One instance of a device plugin, with the options that state which optional calls it supports.
#[derive(Debug, Clone)]
pub(super) struct Endpoint {
    plugin: Plugin,
    /// The identity of the socket file from which the options were read.
    file_id: FileId,
    options: DevicePluginOptions,
}

impl Endpoint {
    /// Calls `GetDevicePluginOptions`. As with the kubelet, the options in `Register` are ignored.
    pub(super) async fn connect(plugin: &Plugin) -> Result<Self, CallError> {
        let client = plugin.connect_endpoint().await?;
        let file_id = client.file_id();
        let options = client
            .with_deadline(plugin.call_deadline(0))
            .get_device_plugin_options()
            .await
            .map_err(CallError::from_client_error)?;
        Ok(Self {
            plugin: plugin.clone(),
            file_id,
            options,
        })
    }

    pub(super) fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    pub(super) fn file_id(&self) -> FileId {
        self.file_id
    }

    /// The name of the resource that the plugin advertises.
    pub(super) fn resource(&self) -> &str {
        self.plugin.name()
    }

    pub(super) fn generation(&self) -> u64 {
        self.plugin.generation()
    }

    /// Whether the plugin supports `GetPreferredAllocation`.
    pub(super) fn supports_preferred_allocation(&self) -> bool {
        self.options.get_preferred_allocation_available
    }

    pub(super) fn requires_pre_start(&self) -> bool {
        self.options.pre_start_required
    }

    /// Calls `ListAndWatch`, and waits for the first list without a deadline.
    pub(super) async fn list_and_watch(
        &self,
    ) -> Result<(ListAndWatchResponse, DeviceListStream), CallError> {
        let client = self.plugin.connect_endpoint().await?;
        client
            .list_and_watch()
            .await
            .map_err(CallError::from_client_error)
    }

    /// Calls `GetPreferredAllocation`. The IDs in the response are not validated.
    pub(super) async fn preferred_devices(
        &self,
        available: Vec<String>,
        must_include: Vec<String>,
        count: usize,
    ) -> Result<Vec<String>, Error> {
        let client = self.connect_client().await?;
        let result = client
            .get_preferred_allocation(available, must_include, count)
            .await;
        result.map_err(|error| self.wrap_call_error(CallError::from_client_error(error)))
    }

    /// Calls `Allocate`, and then `PreStartContainer` unless the request defers it.
    pub(super) async fn allocate(
        &self,
        request: &Request,
        device_ids: &[String],
    ) -> Result<Allocation, Error> {
        let client = self.connect_client().await?;
        let reply = client
            .allocate(device_ids.to_vec())
            .await
            .map_err(|error| self.wrap_call_error(CallError::from_client_error(error)))?;
        if !request.defers_pre_start {
            let result = self.pre_start(device_ids).await;
            result.map_err(|error| self.wrap_call_error(error))?;
        }
        let (owner, device_ids) = (&request.owner, device_ids.to_vec());
        Ok(Allocation {
            pre_start_required: self.options.pre_start_required,
            ..Allocation::new(self.resource(), owner, device_ids, reply)
        })
    }

    /// Calls `PreStartContainer` if the plugin requires it.
    pub(super) async fn pre_start(&self, device_ids: &[String]) -> Result<(), CallError> {
        if !self.options.pre_start_required {
            return Ok(());
        }
        let client = self.plugin.connect_endpoint().await?;
        let result = client.pre_start_container(device_ids.to_vec()).await;
        result.map_err(CallError::from_client_error)
    }

    async fn connect_client(&self) -> Result<Client, Error> {
        let result = self.plugin.connect_endpoint().await;
        result.map_err(|error| self.wrap_call_error(error))
    }

    fn wrap_call_error(&self, source: CallError) -> Error {
        Error::Call {
            resource: self.resource().to_owned(),
            source,
        }
    }
}
