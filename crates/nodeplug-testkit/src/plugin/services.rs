//! The registration, device plugin and DRA services of a scripted plugin. The CSI services are in
//! [`csi`](super::csi).

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use nodeplug_wire::proto::csi::controller_server::ControllerServer;
use nodeplug_wire::proto::csi::identity_server::IdentityServer;
use nodeplug_wire::proto::csi::node_server::NodeServer;
use nodeplug_wire::proto::device::device_plugin_server::{DevicePlugin, DevicePluginServer};
use nodeplug_wire::proto::device::*;
use nodeplug_wire::proto::dra::health::dra_resource_health_server::{
    DraResourceHealth, DraResourceHealthServer,
};
use nodeplug_wire::proto::dra::v1beta1::dra_plugin_server::{DraPlugin, DraPluginServer};
use nodeplug_wire::proto::dra::{health, v1};
use nodeplug_wire::proto::registration;
use nodeplug_wire::proto::registration::registration_server::{Registration, RegistrationServer};
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status};

use super::script::Script;

/// Returns the services of every protocol, regardless of the plugin type in the script.
pub(super) fn routes(script: watch::Sender<Script>) -> Routes {
    let service = Service { script };
    Routes::new(RegistrationServer::new(service.clone()))
        .add_service(IdentityServer::new(service.clone()))
        .add_service(ControllerServer::new(service.clone()))
        .add_service(NodeServer::new(service.clone()))
        .add_service(DevicePluginServer::new(service.clone()))
        .add_service(DraResourceHealthServer::new(service.clone()))
        .add_service(DraPluginServer::new(service))
}

#[derive(Clone)]
pub(super) struct Service {
    pub(super) script: watch::Sender<Script>,
}

impl Service {
    /// Records a call, and delays or hangs it as the script specifies. Then returns the script's
    /// error for `method` if there is one, or else the result of `reply`.
    pub(super) async fn answer<T>(
        &self,
        method: &'static str,
        reply: impl FnOnce(&Script) -> T,
    ) -> Result<Response<T>> {
        self.script.send_modify(|script| script.calls.push(method));

        // Skip a zero delay. Even a zero sleep may last until the timer's next millisecond tick,
        // which would show in benchmarks.
        let delay = self.script.borrow().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }

        let mut changes = self.script.subscribe();
        let script = changes
            .wait_for(|script| !script.hanging.contains(method))
            .await
            .unwrap();
        match script.failing.get(method) {
            Some(status) => Err(status.clone()),
            None => Ok(Response::new(reply(&script))),
        }
    }
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(
        &self,
        _: Request<registration::InfoRequest>,
    ) -> Result<Response<registration::PluginInfo>> {
        self.answer("GetInfo", |script| script.info.clone()).await
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::RegistrationStatusResponse>> {
        self.script.send_modify(|script| {
            if script.first_notification_at.is_none() {
                script.first_notification_at = Some(std::time::Instant::now());
            }
            script.notifications.push(request.into_inner());
        });
        self.answer("NotifyRegistrationStatus", |_| Default::default())
            .await
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        self.answer("GetDevicePluginOptions", |script| script.options)
            .await
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let reply = |script: &Script| {
            self.stream_changes(script, |script| ListAndWatchResponse {
                devices: script.devices.clone(),
            })
        };
        self.answer("ListAndWatch", reply).await
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        let requests = request.into_inner().container_requests;
        self.script
            .send_modify(|script| script.preference_requests.extend(requests));
        let reply = |script: &Script| PreferredAllocationResponse {
            container_responses: vec![ContainerPreferredAllocationResponse {
                device_ids: script.preferred_ids.clone(),
            }],
        };
        self.answer("GetPreferredAllocation", reply).await
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let ids = request.get_ref().container_requests[0].device_ids.join(",");
        let reply = |script: &Script| AllocateResponse {
            container_responses: vec![ContainerAllocateResponse {
                envs: [("IDS".into(), ids)].into(),
                ..script.allocation.clone()
            }],
        };
        self.answer("Allocate", reply).await
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        self.answer("PreStartContainer", |_| PreStartContainerResponse {})
            .await
    }
}

impl Service {
    /// Sends the result of `read`, initially and after each change, until
    /// [`Script::stream_generation`] changes.
    fn stream_changes<T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        script: &Script,
        read: fn(&Script) -> T,
    ) -> BoxStream<'static, Result<T>> {
        let generation = script.stream_generation;
        let replies = stream::unfold(
            (self.script.subscribe(), None),
            move |(mut changes, last_sent)| async move {
                let has_changed = |script: &Script| {
                    script.stream_generation != generation || last_sent != Some(read(script))
                };
                let script = changes.wait_for(has_changed).await.ok()?;
                let reply = (script.stream_generation == generation).then(|| read(&script))?;
                drop(script);
                Some((Ok(reply.clone()), (changes, Some(reply))))
            },
        );
        replies.boxed()
    }
}

#[tonic::async_trait]
impl DraResourceHealth for Service {
    type NodeWatchResourcesStream = BoxStream<'static, Result<health::NodeWatchResourcesResponse>>;

    async fn node_watch_resources(
        &self,
        _: Request<health::NodeWatchResourcesRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>> {
        if self.script.borrow().dra_health.is_none() {
            return Err(Status::unimplemented(""));
        }
        let report = |script: &Script| health::NodeWatchResourcesResponse {
            devices: script.dra_health.clone().unwrap_or_default(),
        };
        self.answer("NodeWatchResources", |script| {
            self.stream_changes(script, report)
        })
        .await
    }
}

#[tonic::async_trait]
impl DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<v1::NodePrepareResourcesRequest>,
    ) -> Result<Response<v1::NodePrepareResourcesResponse>> {
        let requests = self.script.borrow().claim_request_names.clone();
        let mut reply = v1::NodePrepareResourcesResponse::default();
        for claim in request.into_inner().claims {
            let error = match claim.name.as_str() {
                "forgotten" => continue,
                "bad" => "no such device",
                _ => "",
            };
            let device = |request: &str| v1::Device {
                request_names: vec![request.into()],
                pool_name: "pool".into(),
                device_name: format!("{}-{request}", claim.name),
                cdi_device_ids: vec![format!("example.com/device={request}")],
                ..Default::default()
            };
            let result = v1::NodePrepareResourceResponse {
                devices: requests.iter().copied().map(device).collect(),
                error: error.into(),
            };
            reply.claims.insert(claim.uid, result);
        }
        self.answer("NodePrepareResources", |_| reply).await
    }

    /// As in `node_prepare_resources`, the claim `bad` fails and the claim `forgotten` is omitted.
    async fn node_unprepare_resources(
        &self,
        request: Request<v1::NodeUnprepareResourcesRequest>,
    ) -> Result<Response<v1::NodeUnprepareResourcesResponse>> {
        let mut reply = v1::NodeUnprepareResourcesResponse::default();
        for claim in request.into_inner().claims {
            let error = match claim.name.as_str() {
                "forgotten" => continue,
                "bad" => "no such device".into(),
                _ => String::new(),
            };
            let entry = v1::NodeUnprepareResourceResponse { error };
            reply.claims.insert(claim.uid, entry);
        }
        self.answer("NodeUnprepareResources", |_| reply).await
    }
}
