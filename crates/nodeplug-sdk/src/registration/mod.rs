//! Registration through a socket in `plugins_registry`.

use std::path::Path;
use std::sync::Arc;

use nodeplug_wire::Listener;
use nodeplug_wire::proto::registration::registration_server::{self, RegistrationServer};
use nodeplug_wire::proto::registration::{
    CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN, InfoRequest, PluginInfo, RegistrationStatus,
    RegistrationStatusResponse, is_probe,
};
use nodeplug_wire::proto::{device, dra};
use nodeplug_wire::text::printable;
use tokio::sync::{SetOnce, watch};
use tokio::time::timeout;
use tonic::{Request, Response};

use crate::socket::{self, Refusals, Tenant};
use crate::status::Reporter;
use crate::{Error, Status, StatusStream};

/// A plugin's registration socket.
#[derive(Debug)]
#[must_use]
pub struct Registration {
    info: PluginInfo,
    socket_name: String,
    status: Reporter,
    called: Arc<SetOnce<()>>,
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
        Self {
            info,
            socket_name: format!("{name}-reg.sock"),
            status: Reporter::new(),
            called: Arc::default(),
        }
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
        Self::new(
            DRA_PLUGIN,
            name,
            endpoint,
            &[dra::v1::VERSION, dra::v1beta1::VERSION],
        )
    }

    /// Names the socket's file. The default is `<name>-reg.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Follows how the plugin stands with its host.
    pub fn status(&self) -> StatusStream {
        self.status.stream()
    }

    /// Completes when a host first calls. If none does, the directory is probably not the host's.
    pub fn called(&self) -> impl Future<Output = ()> + Send + use<> {
        let called = self.called.clone();
        async move { *called.wait().await }
    }

    /// Serves the socket in the host's registry directory until `shutdown` completes, then removes it.
    ///
    /// The socket is bound again when it is removed, and with back-off after a refusal, since the kubelet never
    /// retries one. A live replacement is left alone. The endpoint must be serving already.
    ///
    /// Dropping the future leaves the file behind, as a crash does.
    pub async fn run(
        self,
        registry_dir: impl AsRef<Path>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let path = socket::socket_path(registry_dir.as_ref(), &self.socket_name)?;
        socket::keep(
            &path,
            Running {
                registration: Arc::new(self),
                refusals: Refusals::default(),
            },
            shutdown,
        )
        .await
    }
}

struct Running {
    registration: Arc<Registration>,
    refusals: Refusals,
}

impl Tenant for Running {
    async fn serve(&mut self, listener: Listener) {
        let status = &self.registration.status;
        if !matches!(*status.0.borrow(), Status::Refused(_)) {
            status.set(Status::Waiting);
        }
        let (verdict, verdicts) = watch::channel(true);
        let service = RegistrationServer::new(Service {
            registration: self.registration.clone(),
            verdict,
        });
        tokio::select! {
            never = listener.serve(service) => match never {},
            _ = retry_is_due(verdicts, &mut self.refusals) => {}
        }
    }

    fn displaced(&mut self) {
        self.registration.status.set(Status::StandingBy);
    }
}

/// A host that retries by itself may accept the plugin during the delay.
async fn retry_is_due(mut verdicts: watch::Receiver<bool>, refusals: &mut Refusals) -> Option<()> {
    loop {
        verdicts.changed().await.ok()?;
        if !*verdicts.borrow_and_update()
            && timeout(
                refusals.next_delay(),
                verdicts.wait_for(|accepted| *accepted),
            )
            .await
            .is_err()
        {
            return Some(());
        }
        *refusals = Refusals::default();
    }
}

struct Service {
    registration: Arc<Registration>,
    verdict: watch::Sender<bool>,
}

#[tonic::async_trait]
impl registration_server::Registration for Service {
    async fn get_info(&self, request: Request<InfoRequest>) -> tonic::Result<Response<PluginInfo>> {
        if !is_probe(&request) {
            // Only the first call sets it.
            let _ = self.registration.called.set(());
        }
        Ok(Response::new(self.registration.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> tonic::Result<Response<RegistrationStatusResponse>> {
        let verdict = request.into_inner();
        let status = if verdict.plugin_registered {
            Status::Registered
        } else {
            Status::Refused(printable(&verdict.error))
        };
        self.registration.status.set(status);
        self.verdict.send_replace(verdict.plugin_registered);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
