//! CSI's Identity service.

use nodeplug_wire::proto::csi::identity_server::Identity;
use nodeplug_wire::proto::csi::plugin_capability::{
    Service, Type, VolumeExpansion, service, volume_expansion,
};
use nodeplug_wire::proto::csi::{
    GetPluginCapabilitiesRequest, GetPluginCapabilitiesResponse, GetPluginInfoRequest,
    GetPluginInfoResponse, PluginCapability, ProbeRequest, ProbeResponse, Readiness,
};
use tonic::{Request, Response, Result};

use super::Inner;
use crate::csi::driver::{Capability, Driver};
use crate::failure::Failure;

#[tonic::async_trait]
impl<D: Driver> Identity for Inner<D> {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Result<Response<GetPluginInfoResponse>> {
        Ok(Response::new(GetPluginInfoResponse {
            name: self.name.clone(),
            vendor_version: self.version.clone(),
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Result<Response<GetPluginCapabilitiesResponse>> {
        let service_capability = |service_type: service::Type| {
            Type::Service(Service {
                r#type: service_type.into(),
            })
        };

        let mut types = Vec::new();
        if [
            Capability::Create,
            Capability::Attach,
            Capability::Expand,
            Capability::Snapshot,
        ]
        .into_iter()
        .any(|capability| self.has_capability(capability))
        {
            types.push(service_capability(service::Type::ControllerService));
        }
        if self.has_capability(Capability::Topology) {
            types.push(service_capability(
                service::Type::VolumeAccessibilityConstraints,
            ));
        }
        if self.has_capability(Capability::Expand) || self.has_capability(Capability::ExpandOnNode)
        {
            types.push(Type::VolumeExpansion(VolumeExpansion {
                r#type: volume_expansion::Type::Online.into(),
            }));
        }

        let capabilities = types
            .into_iter()
            .map(|kind| PluginCapability { r#type: Some(kind) });
        Ok(Response::new(GetPluginCapabilitiesResponse {
            capabilities: capabilities.collect(),
        }))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        let value = self.driver.is_ready().await.map_err(Failure::into_status)?;
        Ok(Response::new(ProbeResponse {
            ready: Some(Readiness { value }),
        }))
    }
}
