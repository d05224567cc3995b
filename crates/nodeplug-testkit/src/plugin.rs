//! A plugin that does as its script says and records what it is told. It has none of the SDK's good manners.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_wire::proto::registration::registration_server::{Registration, RegistrationServer};
use nodeplug_wire::proto::{csi, registration};
use nodeplug_wire::{Listener, SocketFile};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status};

#[derive(Debug, Clone, Default)]
pub struct Script {
    pub info: registration::PluginInfo,
    pub node: csi::NodeGetInfoResponse,
    /// Methods that do not answer while they are listed here.
    pub hanging: BTreeSet<&'static str>,
    pub failing: BTreeMap<&'static str, Status>,
    /// The methods called so far.
    pub calls: Vec<&'static str>,
    pub notices: Vec<registration::RegistrationStatus>,
}

impl Script {
    pub fn new(kind: &str, name: &str, version: &str) -> Self {
        let info = registration::PluginInfo {
            r#type: kind.into(),
            name: name.into(),
            endpoint: String::new(),
            supported_versions: vec![version.into()],
        };
        Self {
            info,
            node: csi::NodeGetInfoResponse { node_id: "node-1".into(), ..Default::default() },
            ..Self::default()
        }
    }

    pub fn csi(name: &str) -> Self {
        Self::new("CSIPlugin", name, "1.0.0")
    }

    pub fn device(name: &str) -> Self {
        Self::new("DevicePlugin", name, "v1beta1")
    }

    pub fn dra(name: &str) -> Self {
        Self::new("DRAPlugin", name, "v1.DRAPlugin")
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn hanging(self, method: &'static str) -> Self {
        self.with(|script| script.hanging.extend([method]))
    }

    pub fn failing(self, method: &'static str, status: Status) -> Self {
        self.with(|script| script.failing.extend([(method, status)]))
    }

    pub fn endpoint(self, path: impl AsRef<Path>) -> Self {
        self.with(|script| script.info.endpoint = path.as_ref().to_str().unwrap().into())
    }

    pub fn node_id(self, id: &str) -> Self {
        self.with(|script| script.node.node_id = id.into())
    }

    pub fn topology(self, key: &str, value: &str) -> Self {
        self.with(|s| s.node.accessible_topology.get_or_insert_default().segments.extend([(key.into(), value.into())]))
    }

    pub fn max_volumes(self, count: i64) -> Self {
        self.with(|script| script.node.max_volumes_per_node = count)
    }

    /// Serves every protocol on one socket, inside a Tokio runtime.
    pub fn serve(self, path: impl AsRef<Path>) -> Fake {
        let service = Service(Arc::new(watch::Sender::new(self)));
        let routes = Routes::new(RegistrationServer::new(service.clone()))
            .add_service(csi::node_server::NodeServer::new(service.clone()));
        let listener = Listener::bind(path).unwrap();
        Fake { file: listener.file(), service, _server: AbortOnDropHandle::new(tokio::spawn(listener.serve(routes))) }
    }
}

/// Dropping it is a crash: connections close and the socket's file stays.
pub struct Fake {
    file: SocketFile,
    service: Service,
    _server: AbortOnDropHandle<std::convert::Infallible>,
}

impl Fake {
    pub fn path(&self) -> PathBuf {
        self.file.path().to_owned()
    }

    pub fn edit(&self, change: impl FnOnce(&mut Script)) {
        self.service.0.send_modify(change);
    }

    pub fn script(&self) -> Script {
        self.service.0.borrow().clone()
    }

    pub fn verdicts(&self) -> Vec<bool> {
        self.service.0.borrow().notices.iter().map(|notice| notice.plugin_registered).collect()
    }

    pub fn calls(&self, method: &str) -> usize {
        self.service.0.borrow().calls.iter().filter(|called| **called == method).count()
    }

    /// Returns as soon as the script meets a condition.
    pub async fn until(&self, condition: impl FnMut(&Script) -> bool) {
        self.service.0.subscribe().wait_for(condition).await.unwrap();
    }

    /// Removes the socket's file, and serves on.
    pub fn unlink(&self) {
        self.file.remove().unwrap();
    }

    pub fn uninstall(self) {
        self.unlink();
    }
}

#[derive(Clone)]
struct Service(Arc<watch::Sender<Script>>);

impl Service {
    async fn answer<T>(&self, method: &'static str, reply: impl FnOnce(&Script) -> T) -> Result<Response<T>> {
        self.0.send_modify(|script| script.calls.push(method));
        let mut changes = self.0.subscribe();
        let script = changes.wait_for(|script| !script.hanging.contains(method)).await.unwrap();
        script.failing.get(method).map_or_else(|| Ok(Response::new(reply(&script))), |status| Err(status.clone()))
    }
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<registration::InfoRequest>) -> Result<Response<registration::PluginInfo>> {
        self.answer("GetInfo", |script| script.info.clone()).await
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::RegistrationStatusResponse>> {
        self.0.send_modify(|script| script.notices.push(request.into_inner()));
        self.answer("NotifyRegistrationStatus", |_| Default::default()).await
    }
}

#[tonic::async_trait]
impl csi::node_server::Node for Service {
    async fn node_get_info(&self, _: Request<csi::NodeGetInfoRequest>) -> Result<Response<csi::NodeGetInfoResponse>> {
        self.answer("NodeGetInfo", |script| script.node.clone()).await
    }
}
