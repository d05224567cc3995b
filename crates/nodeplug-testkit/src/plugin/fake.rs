//! A scripted plugin while it serves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_wire::proto::registration::registration_server::RegistrationServer;
use nodeplug_wire::proto::{csi, device, dra};
use nodeplug_wire::{Listener, SocketFile};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use super::script::Script;
use super::services::Service;

impl Script {
    /// Serves every protocol on one socket, inside a Tokio runtime.
    pub fn serve(self, path: impl AsRef<Path>) -> Fake {
        let stock_tonic = self.stock_tonic;
        let service = Service(Arc::new(watch::Sender::new(self)));
        let routes = Routes::new(RegistrationServer::new(service.clone()))
            .add_service(csi::identity_server::IdentityServer::new(service.clone()))
            .add_service(csi::node_server::NodeServer::new(service.clone()))
            .add_service(device::device_plugin_server::DevicePluginServer::new(
                service.clone(),
            ))
            .add_service(dra::v1beta1::dra_plugin_server::DraPluginServer::new(
                service.clone(),
            ));
        let listener = Listener::bind(path).unwrap();
        let file = listener.file();
        let server = tokio::spawn(async move {
            if !stock_tonic {
                match listener.serve(routes).await {}
            }
            let streams = futures_util::stream::unfold(listener, async |listener| {
                Some((std::io::Result::Ok(listener.accept_raw().await), listener))
            });
            tonic::transport::Server::builder()
                .serve_with_incoming(routes, streams)
                .await
                .unwrap();
        });
        Fake {
            file,
            service,
            _server: AbortOnDropHandle::new(server),
        }
    }
}

/// Dropping it is a crash: connections close and the socket's file stays.
pub struct Fake {
    file: SocketFile,
    service: Service,
    _server: AbortOnDropHandle<()>,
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
        self.service
            .0
            .borrow()
            .notices
            .iter()
            .map(|notice| notice.plugin_registered)
            .collect()
    }

    pub fn calls(&self, method: &str) -> usize {
        self.service
            .0
            .borrow()
            .calls
            .iter()
            .filter(|called| **called == method)
            .count()
    }

    /// Returns as soon as the script meets a condition.
    pub async fn until(&self, condition: impl FnMut(&Script) -> bool) {
        self.service
            .0
            .subscribe()
            .wait_for(condition)
            .await
            .unwrap();
    }

    /// Removes the socket's file, and serves on.
    pub fn unlink(&self) {
        self.file.remove().unwrap();
    }

    pub fn uninstall(self) {
        self.unlink();
    }
}
