//! How a [`Fake`](crate::Fake) answers each call.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use nodeplug_wire::proto::device::*;
use nodeplug_wire::proto::dra::{v1, v1beta1};
use nodeplug_wire::proto::registration::registration_server::Registration;
use nodeplug_wire::proto::{csi, registration};
use tokio::sync::watch;
use tonic::{Request, Response, Result};

use super::script::Script;

#[derive(Clone)]
pub(crate) struct Service(pub(crate) Arc<watch::Sender<Script>>);

impl Service {
    async fn answer<T>(
        &self,
        method: &'static str,
        reply: impl FnOnce(&Script) -> T,
    ) -> Result<Response<T>> {
        self.0.send_modify(|script| script.calls.push(method));
        let delay = self.0.borrow().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let mut changes = self.0.subscribe();
        let script = changes
            .wait_for(|script| !script.hanging.contains(method))
            .await
            .unwrap();
        script.failing.get(method).map_or_else(
            || Ok(Response::new(reply(&script))),
            |status| Err(status.clone()),
        )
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
        self.0.send_modify(|script| {
            script
                .first_notice_at
                .get_or_insert_with(std::time::Instant::now);
            script.notices.push(request.into_inner());
        });
        self.answer("NotifyRegistrationStatus", |_| Default::default())
            .await
    }
}

#[tonic::async_trait]
impl csi::node_server::Node for Service {
    async fn node_get_info(
        &self,
        _: Request<csi::NodeGetInfoRequest>,
    ) -> Result<Response<csi::NodeGetInfoResponse>> {
        self.answer("NodeGetInfo", |script| script.node.clone())
            .await
    }
}

#[tonic::async_trait]
impl device_plugin_server::DevicePlugin for Service {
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
        let changes = self.0.subscribe();
        self.answer("ListAndWatch", |script| {
            let stream = script.stream;
            let lists = futures_util::stream::unfold(
                (changes, None),
                move |(mut changes, sent)| async move {
                    let script = changes
                        .wait_for(|s| s.stream != stream || sent.as_ref() != Some(&s.devices))
                        .await
                        .ok()?;
                    let devices = (script.stream == stream).then(|| script.devices.clone())?;
                    drop(script);
                    Some((
                        Ok(ListAndWatchResponse {
                            devices: devices.clone(),
                        }),
                        (changes, Some(devices)),
                    ))
                },
            );
            lists.boxed()
        })
        .await
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        let preference = |script: &Script| {
            vec![ContainerPreferredAllocationResponse {
                device_ids: script.preferred.clone(),
            }]
        };
        self.answer("GetPreferredAllocation", |script| {
            PreferredAllocationResponse {
                container_responses: preference(script),
            }
        })
        .await
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let envs = [(
            "IDS".into(),
            request.get_ref().container_requests[0].device_ids.join(","),
        )]
        .into();
        self.answer("Allocate", |script| AllocateResponse {
            container_responses: vec![ContainerAllocateResponse {
                envs,
                ..script.allocation.clone()
            }],
        })
        .await
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        self.answer("PreStartContainer", |_| PreStartContainerResponse {})
            .await
    }
}

/// A claim named `bad` fails, and one named `forgotten` gets no answer.
#[tonic::async_trait]
impl v1beta1::dra_plugin_server::DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<v1::NodePrepareResourcesRequest>,
    ) -> Result<Response<v1::NodePrepareResourcesResponse>> {
        let claims = request
            .into_inner()
            .claims
            .into_iter()
            .filter(|claim| claim.name != "forgotten")
            .map(|claim| {
                let error = if claim.name == "bad" {
                    "no such device"
                } else {
                    ""
                };
                (
                    claim.uid,
                    v1::NodePrepareResourceResponse {
                        devices: Vec::new(),
                        error: error.into(),
                    },
                )
            });
        self.answer("NodePrepareResources", |_| {
            v1::NodePrepareResourcesResponse {
                claims: claims.collect(),
            }
        })
        .await
    }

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

#[tonic::async_trait]
impl csi::identity_server::Identity for Service {
    async fn get_plugin_info(
        &self,
        _: Request<csi::GetPluginInfoRequest>,
    ) -> Result<Response<csi::GetPluginInfoResponse>> {
        self.answer("GetPluginInfo", |script| csi::GetPluginInfoResponse {
            name: script.info.name.clone(),
            ..Default::default()
        })
        .await
    }

    async fn probe(&self, _: Request<csi::ProbeRequest>) -> Result<Response<csi::ProbeResponse>> {
        self.answer("Probe", |_| Default::default()).await
    }
}
