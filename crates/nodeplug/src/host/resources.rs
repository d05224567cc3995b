//! The host's state for one generation, and the task that implements each lifecycle action.

use std::future::ready;
use std::path::Path;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use nodeplug_util::FileId;
use nodeplug_util::text::with_causes;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::endpoint_watch::EndpointWatches;
use super::erased::{AnyInstance, Call};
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
pub(super) type Task = BoxFuture<'static, Outcome>;

/// The result of a task.
pub(super) enum Outcome {
    With(Event),
    /// `GetInfo` has succeeded, and the handshake keeps its slot for `register`.
    WithSlot(Event, Slot),
    /// The task created or borrowed the handler's instance, which must be kept for the next call.
    WithInstance(Event, Box<dyn AnyInstance>),
    /// The task was cancelled, and the lifecycle expects no event.
    Cancelled,
    /// The task needed the handler's instance but found none, which is a bug.
    MissingInstance,
}

/// The connections, permits and handler state that the tasks of one generation use.
pub(super) struct Resources {
    socket: Arc<SharedClient>,
    origin: Origin,
    /// Whether a handshake has been started before.
    has_tried: bool,
    slot: Option<Slot>,
    /// See [`ConnectionBudget::try_keep`].
    keep_permit: Option<OwnedSemaphorePermit>,
    /// The plugin that was last passed to the handler's `register`.
    plugin: Option<Plugin>,
    /// The handler's instance. A task takes ownership of it during each call to the handler.
    instance: Option<Box<dyn AnyInstance>>,
    /// Stored separately from `instance`, because monitoring continues during a call to the
    /// handler.
    monitored_endpoint: Option<Plugin>,
    /// See [`Monitor::known_file`].
    endpoint_file: Arc<Mutex<Option<FileId>>>,
    cancel: CancellationToken,
}

impl Resources {
    pub(super) fn new(socket: Arc<SharedClient>, origin: Origin) -> Self {
        Self {
            socket,
            origin,
            has_tried: false,
            slot: None,
            keep_permit: None,
            plugin: None,
            instance: None,
            monitored_endpoint: None,
            endpoint_file: Arc::default(),
            cancel: CancellationToken::new(),
        }
    }

    pub(super) fn get_info(&mut self, slots: &HandshakeSlots) -> Task {
        let queue = slots.queue(self.has_tried);
        self.has_tried = true;
        let socket = self.socket.clone();
        let announced = match &self.origin {
            Origin::KubeletSocket(call) => Some(call.info().clone()),
            Origin::Registry | Origin::CsiEndpoint => None,
        };
        let is_csi_endpoint = matches!(self.origin, Origin::CsiEndpoint);
        let ask = move || async move {
            match announced {
                Some(info) => Ok(info),
                None if is_csi_endpoint => csi_endpoints::get_info(&socket).await,
                None => handshake::get_info(&socket).await,
            }
        };

        self.cancellable(async move {
            match queue.start(ask).await {
                (Ok(info), slot) => Outcome::WithSlot(Event::GotInfo(Ok(info)), slot),
                (Err(error), _) => Outcome::With(Event::GotInfo(Err(failure(error)))),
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
        registration: Call<'static, Box<dyn AnyInstance>>,
        slots: &HandshakeSlots,
        attempt: u32,
    ) -> Task {
        let cancel = self.cancel.clone();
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
            match guard::until_cancelled(cancel, registration).await {
                Ok(instance) => Outcome::WithInstance(Event::Registered(Ok(())), instance),
                Err(error) => Outcome::With(Event::Registered(Err(failure(error)))),
            }
        })
    }

    pub(super) fn keep_instance(&mut self, instance: Box<dyn AnyInstance>) {
        if self.monitored_endpoint.is_none() {
            self.monitored_endpoint = instance.monitored_endpoint();
            let endpoint = self.plugin.as_ref().and_then(Plugin::separate_endpoint);
            let file = endpoint.and_then(SharedClient::connected_file);
            self.endpoint_file = Arc::new(Mutex::new(file));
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
        self.keep_permit = budget.try_keep();
        if self.keep_permit.is_none() {
            self.monitor().disconnect_if_unused();
        }
    }

    pub(super) fn activate(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Outcome::MissingInstance));
        };
        if let Some(plugin) = &self.plugin {
            plugin.set_yield_requested(false);
        }
        Box::pin(async move {
            let result = instance.activate().await;
            Outcome::WithInstance(Event::Activated(result.map_err(failure)), instance)
        })
    }

    pub(super) fn request_yield(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.set_yield_requested(true);
        }
    }

    pub(super) fn stand_by(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.mark_outdated();
        }
    }

    pub(super) fn suspend(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Outcome::MissingInstance));
        };
        let socket = self.socket.clone();
        Box::pin(async move {
            if let Err(error) = instance.suspend().await {
                log_failure("suspend", socket.path(), &error);
            }
            Outcome::WithInstance(Event::Suspended, instance)
        })
    }

    pub(super) fn deregister(&mut self, reason: Reason) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Outcome::MissingInstance));
        };
        self.monitored_endpoint = None;
        let socket = self.socket.clone();
        Box::pin(async move {
            if let Err(error) = instance.deregister(reason).await {
                log_failure("deregister", socket.path(), &error);
            }
            Outcome::With(Event::Deregistered)
        })
    }

    pub(super) fn notify(&mut self, status: RegistrationStatus) -> Task {
        let done = Outcome::With(Event::Notified(Ok(())));
        match &mut self.origin {
            Origin::Registry => {}
            Origin::KubeletSocket(announcement) => {
                announcement.answer(status);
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
            Outcome::With(Event::Notified(result.map_err(failure)))
        })
    }

    pub(super) fn watch(&self, budget: ConnectionBudget, watches: EndpointWatches) -> Task {
        let monitor = self.monitor();
        self.cancellable(async move {
            match monitor.watch(&budget, &watches).await {
                Ok(()) => Outcome::With(Event::Disconnected),
                Err(refusal) => Outcome::With(Event::Revoked(failure(refusal))),
            }
        })
    }

    pub(super) fn probe(&self) -> Task {
        let monitor = self.monitor();
        self.cancellable(async move {
            let result = monitor.probe().await;
            Outcome::With(Event::Probed(result.map_err(failure)))
        })
    }

    /// Cancels the running tasks. Later tasks get a new token.
    pub(super) fn cancel(&mut self) {
        self.cancel.cancel();
        self.cancel = CancellationToken::new();
    }

    fn monitor(&self) -> Monitor {
        Monitor {
            socket: self.socket.clone(),
            endpoint: self.monitored_endpoint.clone(),
            known_file: self.endpoint_file.clone(),
        }
    }

    fn cancellable(&self, work: impl Future<Output = Outcome> + Send + 'static) -> Task {
        let cancel = self.cancel.clone();
        // Without the box, the task would contain three copies of the future's state. That matters
        // because a monitoring task lives as long as its plugin.
        let work = Box::pin(work);
        Box::pin(async move {
            match cancel.run_until_cancelled(work).await {
                Some(outcome) => outcome,
                None => Outcome::Cancelled,
            }
        })
    }
}

fn failure(error: HandlerError) -> Failure {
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
