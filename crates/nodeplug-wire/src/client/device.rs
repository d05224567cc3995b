//! The calls to a device plugin, and the `Register` call that the plugin makes on `kubelet.sock`.

use http::uri::PathAndQuery;
use tokio::time::timeout;
use tonic::{Request, Status, Streaming};

use super::entry_limit::{EntryLimit, EntryLimitCodec};
use super::error::FailedStep;
use super::{Client, Error, Method, limits};
use crate::proto::device::{
    AllocateRequest, AllocateResponse, ContainerAllocateRequest, ContainerAllocateResponse,
    ContainerPreferredAllocationRequest, DevicePluginOptions, Empty, ListAndWatchResponse,
    PreStartContainerRequest, PreStartContainerResponse, PreferredAllocationRequest,
    PreferredAllocationResponse, RegisterRequest,
};

const LIST_AND_WATCH: &str = "ListAndWatch";

const DEVICE_LIST_LIMITS: &[EntryLimit] = &[
    EntryLimit {
        field_path: &[],
        max: limits::MAX_DEVICES,
        noun: "devices",
    },
    // A device counts as one entry, its ID, health and topology as three more, and each of its NUMA
    // nodes as one more. Eight entries per device therefore leave room for four NUMA nodes.
    EntryLimit {
        field_path: &[1, 3],
        max: 8 * limits::MAX_DEVICES,
        noun: "entries, including NUMA nodes",
    },
];
/// The limits on a plugin's response for one container. For `GetPreferredAllocation`, the response
/// lists device IDs. For `Allocate`, it lists environment variables, mounts and device files.
const CONTAINER_RESPONSE_LIMITS: &[EntryLimit] = &[EntryLimit {
    field_path: &[1],
    max: limits::MAX_DEVICES,
    noun: "entries",
}];

const REGISTER: Method = Method::new("/v1beta1.Registration/Register", limits::REGISTER_DEADLINE);
const GET_OPTIONS: Method = Method::new(
    "/v1beta1.DevicePlugin/GetDevicePluginOptions",
    limits::DEVICE_DEADLINE,
);
const GET_PREFERRED_ALLOCATION: Method = Method::new(
    "/v1beta1.DevicePlugin/GetPreferredAllocation",
    limits::PREFERRED_ALLOCATION_DEADLINE,
)
.with_lists(limits::MAX_DEVICE_MESSAGE_BYTES, CONTAINER_RESPONSE_LIMITS);
const ALLOCATE: Method = Method::new("/v1beta1.DevicePlugin/Allocate", limits::DEVICE_DEADLINE)
    .with_lists(limits::MAX_DEVICE_MESSAGE_BYTES, CONTAINER_RESPONSE_LIMITS);
const PRE_START: Method = Method::new(
    "/v1beta1.DevicePlugin/PreStartContainer",
    limits::DEVICE_DEADLINE,
);

impl Client {
    /// Calls `Register`. A plugin makes this call on `kubelet.sock`.
    pub async fn register(&self, request: RegisterRequest) -> Result<(), Error> {
        let Empty {} = self.call(REGISTER, Request::new(request)).await?;
        Ok(())
    }

    /// Calls `GetDevicePluginOptions`.
    pub async fn get_device_plugin_options(&self) -> Result<DevicePluginOptions, Error> {
        self.call(GET_OPTIONS, Request::new(Empty {})).await
    }

    /// Calls `ListAndWatch`, and returns the first device list and the stream of later lists.
    ///
    /// Some plugins send nothing while they have no devices. The wait for the first list therefore
    /// has no deadline, unless [`with_deadline`](Self::with_deadline) has set one.
    ///
    /// # Errors
    ///
    /// In addition to the errors of every [`Client`] call, returns an error if the stream ends
    /// before the first list.
    pub async fn list_and_watch(&self) -> Result<(ListAndWatchResponse, DeviceListStream), Error> {
        let Some(deadline) = self.deadline else {
            return self.open_device_list_stream().await;
        };
        match timeout(deadline, self.open_device_list_stream()).await {
            Ok(result) => result,
            Err(_) => Err(FailedStep::TimedOut {
                method: LIST_AND_WATCH,
                deadline,
            }
            .into()),
        }
    }

    async fn open_device_list_stream(
        &self,
    ) -> Result<(ListAndWatchResponse, DeviceListStream), Error> {
        let path = PathAndQuery::from_static("/v1beta1.DevicePlugin/ListAndWatch");
        let response = self
            .grpc_client(limits::MAX_DEVICE_MESSAGE_BYTES)
            .server_streaming(
                Request::new(Empty {}),
                path,
                EntryLimitCodec::new(DEVICE_LIST_LIMITS),
            )
            .await
            .map_err(stream_error)?;
        let mut lists = DeviceListStream {
            stream: response.into_inner(),
            client: self.clone(),
        };
        match lists.next().await? {
            Some(first) => Ok((first, lists)),
            None => Err(stream_error(Status::unknown(
                "the stream ended before the first device list",
            ))),
        }
    }

    /// Calls `GetPreferredAllocation` for one container. The result is not validated: the plugin
    /// may return any device IDs, or none.
    pub async fn get_preferred_allocation(
        &self,
        available: Vec<String>,
        must_include: Vec<String>,
        count: usize,
    ) -> Result<Vec<String>, Error> {
        let container = ContainerPreferredAllocationRequest {
            available_device_ids: available,
            must_include_device_ids: must_include,
            allocation_size: count.try_into().unwrap_or(i32::MAX),
        };
        let request = PreferredAllocationRequest {
            container_requests: vec![container],
        };
        let response: PreferredAllocationResponse = self
            .call(GET_PREFERRED_ALLOCATION, Request::new(request))
            .await?;
        let preference = response.container_responses.into_iter().next();
        Ok(preference.unwrap_or_default().device_ids)
    }

    /// Calls `Allocate` for one container.
    ///
    /// # Errors
    ///
    /// In addition to the errors of every [`Client`] call, returns an error if the reply contains
    /// no response for the container.
    pub async fn allocate(
        &self,
        device_ids: Vec<String>,
    ) -> Result<ContainerAllocateResponse, Error> {
        let container = ContainerAllocateRequest { device_ids };
        let request = AllocateRequest {
            container_requests: vec![container],
        };
        let response: AllocateResponse = self.call(ALLOCATE, Request::new(request)).await?;
        match response.container_responses.into_iter().next() {
            Some(container_response) => Ok(container_response),
            None => Err(Error::from_status(
                "Allocate",
                Status::unknown("the reply contains no container response"),
            )),
        }
    }

    /// Calls `PreStartContainer`.
    pub async fn pre_start_container(&self, device_ids: Vec<String>) -> Result<(), Error> {
        let request = Request::new(PreStartContainerRequest { device_ids });
        let PreStartContainerResponse {} = self.call(PRE_START, request).await?;
        Ok(())
    }
}

/// An open `ListAndWatch` stream. It keeps its connection open, and dropping it cancels the stream.
#[derive(Debug)]
pub struct DeviceListStream {
    stream: Streaming<ListAndWatchResponse>,
    client: Client,
}

impl DeviceListStream {
    /// Waits for the next device list, without a deadline. Returns `None` if the plugin has ended
    /// the stream without an error.
    ///
    /// This method is cancel safe: dropping the future does not lose a list.
    ///
    /// # Errors
    ///
    /// Returns an error if the connection breaks, the plugin sends an error, or a list exceeds the
    /// size limit.
    pub async fn next(&mut self) -> Result<Option<ListAndWatchResponse>, Error> {
        self.stream.message().await.map_err(stream_error)
    }

    /// Returns the client whose connection carries the stream.
    pub fn client(&self) -> &Client {
        &self.client
    }
}

fn stream_error(status: Status) -> Error {
    Error::from_status(LIST_AND_WATCH, status)
}
