//! Answers the host on a registration socket, and asks for a fresh socket after a refusal.
//!
//! The kubelet never retries a plugin that it has refused, but it takes a new socket for a new
//! plugin. So binding again is the only way to retry.

use std::sync::Arc;

use nodeplug_wire::Listener;
use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::proto::registration::registration_server::{self, RegistrationServer};
use nodeplug_wire::proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, is_probe,
};
use nodeplug_wire::text::printable;
use tokio::sync::{SetOnce, watch};
use tokio::time::timeout;
use tonic::{Request, Response};

use crate::socket::SocketServer;
use crate::status::{REFUSAL_BACKOFF, Status, StatusSender};

/// What lasts from one of a plugin's registration sockets to the next.
pub(super) struct Server {
    info: PluginInfo,
    status: StatusSender,
    called: Arc<SetOnce<()>>,
    backoff: Backoff,
}

/// The host's latest `NotifyRegistrationStatus` on one socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Notice {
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

    /// Returns once a refusal has stood for the back-off's delay.
    async fn wait_until_retry_is_due(&mut self, mut notices: watch::Receiver<Notice>) {
        while notices.changed().await.is_ok() {
            let notice = *notices.borrow_and_update();
            if notice == Notice::Refused {
                // A host that retries by itself may accept the plugin during the delay.
                let accepted = notices.wait_for(|&notice| notice == Notice::Accepted);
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
        // A refusal stays the status through the retries, so that its reason can be read.
        if !self.status.is_refused() {
            self.status.set(Status::Waiting);
        }

        let (notice, notices) = watch::channel(Notice::NoneYet);
        let service = RegistrationServer::new(Service {
            info: self.info.clone(),
            status: self.status.clone(),
            called: self.called.clone(),
            notice,
        });
        tokio::select! {
            never = listener.serve(service) => match never {},
            () = self.wait_until_retry_is_due(notices) => {}
        }
    }

    fn stand_by(&mut self) {
        self.status.set(Status::StandingBy);
    }
}

/// The gRPC service on one socket.
struct Service {
    info: PluginInfo,
    status: StatusSender,
    called: Arc<SetOnce<()>>,
    notice: watch::Sender<Notice>,
}

#[tonic::async_trait]
impl registration_server::Registration for Service {
    async fn get_info(&self, request: Request<InfoRequest>) -> tonic::Result<Response<PluginInfo>> {
        if !is_probe(&request) {
            // This fails for every call but the first, and changes nothing then.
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
            self.notice.send_replace(Notice::Accepted);
        } else {
            self.status.set(Status::Refused(printable(&request.error)));
            self.notice.send_replace(Notice::Refused);
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
