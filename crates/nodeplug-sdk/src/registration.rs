//! Registration through a socket in `plugins_registry`.

use std::path::Path;

use nodeplug_wire::Listener;
use nodeplug_wire::proto::registration::registration_server::{self, RegistrationServer};
use nodeplug_wire::proto::registration::{
    CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN, InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use nodeplug_wire::proto::{device, dra};
use nodeplug_wire::text::printable;
use tokio::sync::watch;
use tonic::{Request, Response};

use crate::{Error, Status, StatusStream};

/// A plugin's registration socket.
#[derive(Debug)]
#[must_use]
pub struct Registration {
    info: PluginInfo,
    socket_name: String,
    status: watch::Sender<Status>,
}

impl Registration {
    /// Describes a plugin of any type. `endpoint` is the socket on which it serves, as the *host* sees the path.
    pub fn new(kind: &str, name: &str, endpoint: impl AsRef<Path>, versions: &[&str]) -> Self {
        let info = PluginInfo {
            r#type: kind.into(),
            name: name.into(),
            endpoint: endpoint.as_ref().to_string_lossy().into(),
            supported_versions: versions.iter().map(|&version| version.into()).collect(),
        };
        Self { info, socket_name: format!("{name}-reg.sock"), status: watch::Sender::new(Status::Waiting) }
    }

    /// Describes a CSI driver.
    pub fn csi(name: &str, endpoint: impl AsRef<Path>) -> Self {
        Self::new(CSI_PLUGIN, name, endpoint, &["1.0.0"])
    }

    /// Describes a device plugin. In its socket's name, `_` stands for the resource's `/`.
    pub fn device(resource: &str, endpoint: impl AsRef<Path>) -> Self {
        Self::new(DEVICE_PLUGIN, resource, endpoint, &[device::VERSION])
            .socket_name(format!("{}-reg.sock", resource.replace('/', "_")))
    }

    /// Describes a DRA driver that serves both the v1 and the v1beta1 service.
    pub fn dra(name: &str, endpoint: impl AsRef<Path>) -> Self {
        Self::new(DRA_PLUGIN, name, endpoint, &[dra::v1::VERSION, dra::v1beta1::VERSION])
    }

    /// Names the socket's file. The default is `<name>-reg.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Follows how the plugin stands with its host.
    pub fn status(&self) -> StatusStream {
        StatusStream::new(self.status.subscribe())
    }

    /// Serves the socket in the host's registry directory until `shutdown` completes, then removes it.
    ///
    /// The endpoint must be serving already. Dropping the future leaves the file behind, as a crash does.
    pub async fn run(self, registry_dir: impl AsRef<Path>, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        if self.socket_name.is_empty() || self.socket_name.starts_with('.') || self.socket_name.contains('/') {
            return Err(Error::SocketName(self.socket_name));
        }
        let listener = Listener::bind(registry_dir.as_ref().join(&self.socket_name))?;
        let file = listener.file();
        let mut serving =
            std::pin::pin!(listener.serve(RegistrationServer::new(Service { info: self.info, status: self.status })));
        tokio::select! {
            never = &mut serving => match never {},
            () = shutdown => file.remove().map_err(|error| Error::Remove(file.path().to_owned(), error)),
        }
    }
}

struct Service {
    info: PluginInfo,
    status: watch::Sender<Status>,
}

#[tonic::async_trait]
impl registration_server::Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> tonic::Result<Response<PluginInfo>> {
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> tonic::Result<Response<RegistrationStatusResponse>> {
        let verdict = request.into_inner();
        let status =
            if verdict.plugin_registered { Status::Registered } else { Status::Refused(printable(&verdict.error)) };
        self.status.send_replace(status);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
