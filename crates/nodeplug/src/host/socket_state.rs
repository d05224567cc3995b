//! The host's state for one socket, and the task that implements each action of the lifecycle state
//! machine.

use std::future::ready;
use std::path::Path;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use nodeplug_util::FileId;
use nodeplug_util::text::with_causes;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::endpoint_watch::EndpointWatches;
use super::erased::{AnyInstance, HandlerFuture};
use super::handshake_slots::{HandshakeSlots, Slot};
use super::kubelet_socket::Announcement;
use super::monitor::{ConnectionBudget, Monitor};
use super::{csi_endpoints, guard, handshake};
use crate::lifecycle::{Event, Failure};
use crate::model::{Generation, HandlerError, Info, Reason, RegistrationStatus};
use crate::plugin::{Plugin, SharedClient};
use crate::runtime::may_log;

/// How the host learned about a socket. Only a socket in the registry directory serves the
/// registration API.
pub(super) enum Origin {
    Registry,
    KubeletSocket(Announcement),
    CsiEndpoint,
}

/// The future that carries out one action.
pub(super) type Task = BoxFuture<'static, TaskOutcome>;

/// The result of a task.
pub(super) enum TaskOutcome {
    Event(Event),
    /// `GetInfo` has succeeded, and the handshake keeps its slot for `register`.
    EventWithSlot(Event, Slot),
    /// The task created or borrowed the handler's instance, which must be kept for the next call.
    EventWithInstance(Event, Box<dyn AnyInstance>),
    /// The task was cancelled, and the lifecycle expects no event.
    Cancelled,
    /// The task needed the handler's instance but found none, which is a bug.
    MissingInstance,
}

/// The connections, permits and handler state that the tasks of one socket use.
pub(super) struct SocketState {
    socket: Arc<SharedClient>,
    origin: Origin,
    /// Whether a handshake has been started before.
    has_started_handshake: bool,
    slot: Option<Slot>,
    /// Held while the gRPC connections may stay open between calls. See
    /// [`ConnectionBudget::try_acquire_keep_permit`].
    keep_permit: Option<OwnedSemaphorePermit>,
    /// The plugin that was last passed to the handler's `register`.
    plugin: Option<Plugin>,
    /// The handler's instance. A task takes ownership of it during each call to the handler.
    instance: Option<Box<dyn AnyInstance>>,
    /// The plugin, if its endpoint is monitored. This is stored separately from `instance`, because
    /// monitoring continues during a call to the handler.
    monitored_plugin: Option<Plugin>,
    /// See [`Monitor::endpoint_file_id`].
    endpoint_file_id: Arc<Mutex<Option<FileId>>>,
    cancel_token: CancellationToken,
}

impl SocketState {
    pub(super) fn new(socket: Arc<SharedClient>, origin: Origin) -> Self {
        Self {
            socket,
            origin,
            has_started_handshake: false,
            slot: None,
            keep_permit: None,
            plugin: None,
            instance: None,
            monitored_plugin: None,
            endpoint_file_id: Arc::default(),
            cancel_token: CancellationToken::new(),
        }
    }

    pub(super) fn get_info(&mut self, slots: &HandshakeSlots) -> Task {
        let queue = slots.queue(self.has_started_handshake);
        self.has_started_handshake = true;
        let socket = self.socket.clone();
        let announced_info = match &self.origin {
            Origin::KubeletSocket(call) => Some(call.info().clone()),
            Origin::Registry | Origin::CsiEndpoint => None,
        };
        let is_csi_endpoint = matches!(self.origin, Origin::CsiEndpoint);
        let request_info = move || async move {
            match announced_info {
                Some(info) => Ok(info),
                None if is_csi_endpoint => csi_endpoints::get_info(&socket).await,
                None => handshake::get_info(&socket).await,
            }
        };

        self.cancellable_task(async move {
            match queue.acquire_and_call(request_info).await {
                (Ok(info), slot) => TaskOutcome::EventWithSlot(Event::GotInfo(Ok(info)), slot),
                (Err(error), _) => TaskOutcome::Event(Event::GotInfo(Err(to_failure(error)))),
            }
        })
    }

    /// Keeps the handshake slot that `GetInfo` acquired, for use by `register`.
    pub(super) fn keep_slot(&mut self, slot: Slot) {
        self.slot = Some(slot);
    }

    pub(super) fn free_unused_slot(&mut self) {
        if self.slot.take().is_some() {
            self.socket.disconnect();
        }
    }

    /// Creates the [`Plugin`] to pass to the handler's `register`, and keeps a clone.
    pub(super) fn new_plugin(&mut self, id: Generation, attempt: u32, info: Arc<Info>) -> Plugin {
        let plugin = Plugin::new(id, attempt, info, self.socket.clone());
        self.plugin = Some(plugin.clone());
        plugin
    }

    pub(super) fn register(
        &mut self,
        registration: HandlerFuture<'static, Box<dyn AnyInstance>>,
        slots: &HandshakeSlots,
        attempt: u32,
    ) -> Task {
        let cancel = self.cancel_token.clone();
        let kept_slot = self.slot.take();
        let queue = slots.queue(attempt > 0);
        let registration = Box::pin(async move {
            let _slot = match kept_slot {
                Some(slot) => slot,
                None => queue.acquire().await,
            };
            registration.await
        });
        Box::pin(async move {
            match guard::register_until_cancelled(cancel, registration).await {
                Ok(instance) => TaskOutcome::EventWithInstance(Event::Registered(Ok(())), instance),
                Err(error) => TaskOutcome::Event(Event::Registered(Err(to_failure(error)))),
            }
        })
    }

    pub(super) fn keep_instance(&mut self, instance: Box<dyn AnyInstance>) {
        if self.monitored_plugin.is_none() {
            self.monitored_plugin = instance.monitored_plugin();
            let endpoint = self.plugin.as_ref().and_then(Plugin::separate_endpoint);
            let file = endpoint.and_then(SharedClient::connected_file);
            self.endpoint_file_id = Arc::new(Mutex::new(file));
        }
        self.instance = Some(instance);
    }

    /// Closes the connections that are no longer needed after `event`.
    pub(super) fn release_connections_after(&mut self, event: &Event, budget: &ConnectionBudget) {
        match event {
            Event::Registered(Err(_)) | Event::Deregistered => self.drop_connections(),
            Event::Notified(_) | Event::Probed(Ok(_)) => self.keep_or_close_connections(budget),
            Event::Probed(Err(_)) => self.keep_permit = None,
            _ => {}
        }
    }

    /// Drops the connections, so that a plugin uses no file descriptor while it waits for a retry.
    fn drop_connections(&mut self) {
        self.plugin = None;
        self.keep_permit = None;
        self.socket.disconnect();
    }

    /// Called when the host has finished its own calls to the plugin. Keeps the gRPC connections if
    /// the budget allows, and otherwise closes those that are unused.
    fn keep_or_close_connections(&mut self, budget: &ConnectionBudget) {
        if self.plugin.is_none() || self.keep_permit.is_some() {
            return;
        }
        self.keep_permit = budget.try_acquire_keep_permit();
        if self.keep_permit.is_none() {
            self.monitor().disconnect_if_unused();
        }
    }

    pub(super) fn activate(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(TaskOutcome::MissingInstance));
        };
        if let Some(plugin) = &self.plugin {
            plugin.set_yield_requested(false);
        }
        Box::pin(async move {
            let result = instance.activate().await;
            TaskOutcome::EventWithInstance(Event::Activated(result.map_err(to_failure)), instance)
        })
    }

    /// Asks a running `activate` to finish early, because another call to the handler is waiting.
    pub(super) fn request_yield(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.set_yield_requested(true);
        }
    }

    pub(super) fn mark_standby(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.mark_outdated();
        }
    }

    pub(super) fn suspend(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(TaskOutcome::MissingInstance));
        };
        let socket = self.socket.clone();
        Box::pin(async move {
            if let Err(error) = instance.suspend().await {
                log_failure("suspend", socket.path(), &error);
            }
            TaskOutcome::EventWithInstance(Event::Suspended, instance)
        })
    }

    pub(super) fn deregister(&mut self, reason: Reason) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(TaskOutcome::MissingInstance));
        };
        self.monitored_plugin = None;
        let socket = self.socket.clone();
        Box::pin(async move {
            if let Err(error) = instance.deregister(reason).await {
                log_failure("deregister", socket.path(), &error);
            }
            TaskOutcome::Event(Event::Deregistered)
        })
    }

    pub(super) fn notify(&mut self, status: RegistrationStatus) -> Task {
        let done = TaskOutcome::Event(Event::Notified(Ok(())));
        match &mut self.origin {
            Origin::Registry => {}
            Origin::KubeletSocket(announcement) => {
                announcement.reply(status);
                return Box::pin(ready(done));
            }
            Origin::CsiEndpoint => return Box::pin(ready(done)),
        }

        let socket = self.socket.clone();
        Box::pin(async move {
            let is_failure = status.is_err();
            let result = handshake::notify(&socket, status).await;
            if is_failure {
                socket.disconnect();
            }
            TaskOutcome::Event(Event::Notified(result.map_err(to_failure)))
        })
    }

    pub(super) fn start_monitoring(
        &self,
        budget: ConnectionBudget,
        watches: EndpointWatches,
    ) -> Task {
        let monitor = self.monitor();
        self.cancellable_task(async move {
            match monitor.wait_until_probe_needed(&budget, &watches).await {
                Ok(()) => TaskOutcome::Event(Event::Disconnected),
                Err(refusal) => TaskOutcome::Event(Event::Revoked(to_failure(refusal))),
            }
        })
    }

    pub(super) fn probe(&self) -> Task {
        let monitor = self.monitor();
        self.cancellable_task(async move {
            let result = monitor.probe().await;
            TaskOutcome::Event(Event::Probed(result.map_err(to_failure)))
        })
    }

    /// Cancels the running tasks. Later tasks get a new token.
    pub(super) fn cancel(&mut self) {
        self.cancel_token.cancel();
        self.cancel_token = CancellationToken::new();
    }

    fn monitor(&self) -> Monitor {
        Monitor {
            socket: self.socket.clone(),
            monitored_plugin: self.monitored_plugin.clone(),
            endpoint_file_id: self.endpoint_file_id.clone(),
        }
    }

    fn cancellable_task(&self, work: impl Future<Output = TaskOutcome> + Send + 'static) -> Task {
        let cancel = self.cancel_token.clone();
        // Without the box, the task would contain three copies of the future's state. That matters
        // because a monitoring task lives as long as its plugin.
        let work = Box::pin(work);
        Box::pin(async move {
            match cancel.run_until_cancelled(work).await {
                Some(outcome) => outcome,
                None => TaskOutcome::Cancelled,
            }
        })
    }
}

fn to_failure(error: HandlerError) -> Failure {
    Failure {
        kind: error.kind,
        message: with_causes(&error),
    }
}

/// Logs a panic or a timeout in a handler call that is not retried, and so does not appear in the
/// registry.
fn log_failure(call: &str, socket: &Path, error: &HandlerError) {
    if may_log("handlers") {
        tracing::warn!(path = ?socket, error = with_causes(error), "{call} failed");
    }
}
