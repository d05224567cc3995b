//! `kubelet.sock`, on which device plugins call `Register`.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::lock;
use nodeplug_wire::proto::device::registration_server::{Registration, RegistrationServer};
use nodeplug_wire::proto::device::{Empty, RegisterRequest};
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, PluginInfo};
use nodeplug_wire::{Listener, rules};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use super::Discovery;
use super::plugin::{Mechanism, Plugin};
use super::root::Root;
use crate::error::FailedStep;
use nodeplug_wire::handshake::{CallFailure, CallFailureKind};

/// The maximum number of `Register` calls to queue between two polls. Further calls are rejected.
const MAX_QUEUED_CALLS: usize = 1024;

/// The server on `kubelet.sock`. Dropping it closes the server and its connections.
pub(crate) struct KubeletSocket {
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    /// The plugins that have called `Register` since the last poll, including those with an invalid
    /// name.
    queued_plugins: Vec<Plugin>,
    /// Endpoints that were named in a `Register` call and have not responded yet.
    pending_endpoints: BTreeSet<PathBuf>,
    /// For each plugin socket, a token that is cancelled when the plugin's latest `ListAndWatch`
    /// stream ends.
    streams: HashMap<PathBuf, CancellationToken>,
    rejects_duplicate_register: bool,
}

impl KubeletSocket {
    /// Starts the server. `timeout` is how long a `Register` call waits for the endpoint that it
    /// names.
    pub(super) fn serve(root: &Root, timeout: Duration) -> Result<Self, FailedStep> {
        let listener = Listener::bind_blocking(root.kubelet_socket())
            .map_err(FailedStep::BindKubeletSocket)?;
        let state = Arc::<Mutex<State>>::default();
        let service = RegistrationServer::new(Service {
            state: state.clone(),
            dir: root.device_plugins.clone(),
            timeout,
        });

        let server = tokio::spawn(async { match listener.serve(service).await {} });
        Ok(Self {
            state,
            _server: AbortOnDropHandle::new(server),
        })
    }

    /// Returns the `Register` calls received since the last poll, without waiting.
    pub(super) fn take_calls(&mut self) -> Discovery {
        let mut state = lock(&self.state);
        let mut discovery = Discovery {
            plugins: std::mem::take(&mut state.queued_plugins),
            ..Discovery::default()
        };
        for socket in &state.pending_endpoints {
            let reason = not_serving_message(socket);
            discovery.add_failure(socket.clone(), Mechanism::KubeletSocket, reason);
        }
        discovery
    }

    /// Discards the queued calls, so that a call from an earlier instance of the plugin is not
    /// attributed to the next instance.
    pub(crate) fn discard_queued_calls(&mut self) {
        let mut state = lock(&self.state);
        state.queued_plugins.clear();
        state.pending_endpoints.clear();
    }

    /// Sets whether to reject `Register` for a socket that has an open `ListAndWatch` stream, as
    /// kubelets after 1.34 do.
    pub(crate) fn set_reject_duplicate_register(&mut self, should_reject: bool) {
        lock(&self.state).rejects_duplicate_register = should_reject;
    }

    pub(crate) fn track_stream(&mut self, plugin: &Plugin) {
        let streams = &mut lock(&self.state).streams;
        streams.extend(
            plugin
                .stream_end_token()
                .map(|end| (plugin.socket.clone(), end)),
        );
    }
}

fn not_serving_message(socket: &std::path::Path) -> String {
    format!(
        "the plugin called Register before it was serving on {}",
        socket.display()
    )
}

struct Service {
    state: Arc<Mutex<State>>,
    dir: PathBuf,
    timeout: Duration,
}

impl Service {
    fn plugin_from_request(&self, request: RegisterRequest) -> Plugin {
        let socket = rules::resolve_device_endpoint(&self.dir, &request.endpoint);
        let info = PluginInfo {
            r#type: DEVICE_PLUGIN.into(),
            name: request.resource_name,
            endpoint: String::new(),
            supported_versions: vec![request.version],
        };
        Plugin::new(Mechanism::KubeletSocket, socket, info)
    }

    fn check_not_connected(&self, plugin: &Plugin) -> tonic::Result<()> {
        let state = lock(&self.state);
        let stream_end = state.streams.get(&plugin.socket);
        if state.rejects_duplicate_register && stream_end.is_some_and(|end| !end.is_cancelled()) {
            let socket = plugin.socket.display();
            return Err(Status::unknown(format!(
                "{}: {socket}",
                rules::ALREADY_CONNECTED
            )));
        }
        Ok(())
    }

    async fn wait_for_endpoint(&self, plugin: &Plugin) -> tonic::Result<()> {
        // Record the endpoint before waiting for it. If the running case times out before this wait
        // does, the case's failure message can then name the endpoint.
        lock(&self.state)
            .pending_endpoints
            .insert(plugin.socket.clone());

        let response = plugin.wait_for_endpoint(self.timeout, self.timeout, means_not_serving);
        if response
            .await
            .is_err_and(|failure| means_not_serving(&failure))
        {
            return Err(Status::unknown(not_serving_message(&plugin.socket)));
        }
        Ok(())
    }

    fn enqueue(&self, plugin: Plugin) -> tonic::Result<()> {
        let mut state = lock(&self.state);
        if state.queued_plugins.len() >= MAX_QUEUED_CALLS {
            return Err(Status::resource_exhausted("too many calls"));
        }
        state.pending_endpoints.remove(&plugin.socket);
        state.queued_plugins.push(plugin);
        Ok(())
    }
}

/// Returns whether the failure means that the endpoint is not serving. An endpoint that returns an
/// error is serving, and a later case evaluates that error.
fn means_not_serving(failure: &CallFailure) -> bool {
    !matches!(
        failure.kind,
        CallFailureKind::BadAnswer | CallFailureKind::Unimplemented
    )
}

#[tonic::async_trait]
impl Registration for Service {
    /// Like the real kubelet, this responds only after the plugin's endpoint has responded.
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let plugin = self.plugin_from_request(request.into_inner());
        let info = &plugin.info;
        if let Err(reason) = rules::check_device_plugin(&info.name, &info.supported_versions) {
            // Queue the plugin anyway, so that the report shows why it is invalid. Still reject the
            // call, as a real kubelet does: the plugin's reaction, such as exiting, may affect the
            // other resources that it registers.
            self.enqueue(plugin)?;
            return Err(Status::unknown(reason));
        }

        self.check_not_connected(&plugin)?;
        self.wait_for_endpoint(&plugin).await?;
        self.enqueue(plugin)?;
        Ok(Response::new(Empty {}))
    }
}
