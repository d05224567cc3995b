//! `kubelet.sock`, on which device plugins call `Register`.

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::Listener;
use nodeplug_wire::proto::device::registration_server::{Registration, RegistrationServer};
use nodeplug_wire::proto::device::{Empty, RegisterRequest};
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, PluginInfo};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use super::plugin::{Mechanism, Plugin};
use super::root::Root;
use crate::error::Step;
use crate::handshake::{CallFailure, CallFailureKind};

/// A plugin that calls more often than this before a case looks is refused.
const MAX_QUEUED_CALLS: usize = 16;

/// What has become of a call to `Register`.
pub(super) enum RegisterCall {
    Accepted(Plugin),
    /// The endpoint does not answer yet. The text says so, for the report.
    Waiting(String),
}

/// The server on `kubelet.sock`. Dropping it closes the server and its connections.
pub(super) struct KubeletSocket {
    calls: mpsc::Receiver<RegisterCall>,
    _server: AbortOnDropHandle<()>,
}

impl KubeletSocket {
    /// `timeout` is how long a call waits for the endpoint that it names.
    pub(super) fn serve(root: &Root, timeout: Duration) -> Result<Self, Step> {
        let listener = Listener::bind(root.kubelet_socket()).map_err(Step::BindKubeletSocket)?;
        let (sender, calls) = mpsc::channel(MAX_QUEUED_CALLS);
        let service = RegistrationServer::new(Service {
            calls: sender,
            dir: root.device_plugins.clone(),
            timeout,
        });

        let server = tokio::spawn(async { match listener.serve(service).await {} });
        Ok(Self {
            calls,
            _server: AbortOnDropHandle::new(server),
        })
    }

    /// The oldest call that has not been taken yet. This does not wait for one.
    pub(super) fn next_call(&mut self) -> Option<RegisterCall> {
        self.calls.try_recv().ok()
    }
}

struct Service {
    calls: mpsc::Sender<RegisterCall>,
    dir: PathBuf,
    timeout: Duration,
}

impl Service {
    fn plugin_of(&self, request: RegisterRequest) -> Plugin {
        let socket = nodeplug_wire::rules::device_endpoint(&self.dir, &request.endpoint);
        let info = PluginInfo {
            r#type: DEVICE_PLUGIN.into(),
            name: request.resource_name,
            endpoint: String::new(),
            supported_versions: vec![request.version],
        };
        Plugin::new(Mechanism::KubeletSocket, socket, info)
    }

    /// Queues the news only if nothing else is queued, so that it never crowds out a plugin.
    fn tell_of_waiting(&self, reason: &str) {
        let is_empty = self.calls.capacity() == self.calls.max_capacity();
        if is_empty {
            let _ = self.calls.try_send(RegisterCall::Waiting(reason.into()));
        }
    }
}

/// An endpoint that answers with an error is serving, and a case judges that answer later.
fn means_not_serving(failure: &CallFailure) -> bool {
    failure.kind != CallFailureKind::BadAnswer
}

#[tonic::async_trait]
impl Registration for Service {
    /// Like the real kubelet, it answers only once the endpoint has.
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let plugin = self.plugin_of(request.into_inner());
        let too_early = format!(
            "it called Register while nothing served {}",
            plugin.socket.display()
        );

        let should_retry = |failure: &CallFailure| {
            if !means_not_serving(failure) {
                return false;
            }
            // The case may give up before this call does, and should be able to say why.
            self.tell_of_waiting(&too_early);
            true
        };
        let answer = plugin
            .wait_for_endpoint(self.timeout, self.timeout, should_retry)
            .await;
        if let Err(failure) = answer
            && means_not_serving(&failure)
        {
            return Err(Status::unknown(too_early));
        }

        match self.calls.try_send(RegisterCall::Accepted(plugin)) {
            Ok(()) => Ok(Response::new(Empty {})),
            Err(_) => Err(Status::resource_exhausted("too many calls")),
        }
    }
}
