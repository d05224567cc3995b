//! Serves the registration API, and requests a new socket after the host rejects the plugin.
//!
//! The kubelet never retries a rejected plugin, but it treats a new socket as a new plugin. Binding
//! again is therefore the only way to retry.

use std::sync::Arc;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::text::printable;
use nodeplug_wire::Listener;
use nodeplug_wire::proto::registration::registration_server::{self, RegistrationServer};
use nodeplug_wire::proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, is_probe,
};
use tokio::sync::{SetOnce, watch};
use tokio::time::timeout;
use tonic::{Request, Response};

use crate::socket::SocketServer;
use crate::status::{REFUSAL_BACKOFF, Status, StatusSender};

/// The state of a registration that persists when its socket is bound again.
pub(super) struct Server {
    info: PluginInfo,
    status: StatusSender,
    /// Set when a host first calls `GetInfo`.
    called: Arc<SetOnce<()>>,
    backoff: Backoff,
}

/// The host's latest `NotifyRegistrationStatus` on one socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Notification {
    NoneYet,
    Accepted,
    Refused,
}

impl Server {
    pub(super) fn new(info: PluginInfo, status: StatusSender, called: Arc<SetOnce<()>>) -> Self {
        Self {
            info,
            status,
            called,
            backoff: REFUSAL_BACKOFF,
        }
    }

    /// Returns once the host has rejected the plugin, and has not accepted it within the back-off
    /// delay.
    async fn wait_until_retry_is_due(&mut self, mut notifications: watch::Receiver<Notification>) {
        while notifications.changed().await.is_ok() {
            let notification = *notifications.borrow_and_update();
            if notification == Notification::Refused {
                // A host that retries automatically may accept the plugin during the delay.
                let accepted =
                    notifications.wait_for(|&notification| notification == Notification::Accepted);
                if timeout(self.backoff.next_delay(), accepted).await.is_err() {
                    return;
                }
            }
            self.backoff.reset();
        }
    }
}

impl SocketServer for Server {
    async fn serve(&mut self, listener: Listener) {
        // Keep the `Refused` status during retries, so that its reason stays readable.
        if !self.status.is_refused() {
            self.status.set(Status::Waiting);
        }

        let (notification, notifications) = watch::channel(Notification::NoneYet);
        let service = RegistrationServer::new(Service {
            info: self.info.clone(),
            status: self.status.clone(),
            called: self.called.clone(),
            notification,
        });
        tokio::select! {
            never = listener.serve(service) => match never {},
            () = self.wait_until_retry_is_due(notifications) => {}
        }
    }

    fn report_standby(&mut self) {
        self.status.set(Status::StandingBy);
    }
}

/// The gRPC service on one socket.
struct Service {
    info: PluginInfo,
    status: StatusSender,
    called: Arc<SetOnce<()>>,
    notification: watch::Sender<Notification>,
}

#[tonic::async_trait]
impl registration_server::Registration for Service {
    async fn get_info(&self, request: Request<InfoRequest>) -> tonic::Result<Response<PluginInfo>> {
        // A probe comes from a health check or a diagnostic tool, so it does not count as a call
        // from the host.
        if !is_probe(&request) {
            // `set` fails harmlessly if a host has called before.
            let _ = self.called.set(());
        }
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> tonic::Result<Response<RegistrationStatusResponse>> {
        let request = request.into_inner();
        if request.plugin_registered {
            self.status.set(Status::Registered);
            self.notification.send_replace(Notification::Accepted);
        } else {
            self.status.set(Status::Refused(printable(&request.error)));
            self.notification.send_replace(Notification::Refused);
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
