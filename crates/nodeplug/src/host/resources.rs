//! What the host holds for one generation, and the work of each action on it.

use std::future::ready;
use std::path::Path;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use nodeplug_wire::FileId;
use nodeplug_wire::text::with_causes;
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

/// How the host has learnt of a socket. Only one in the registry serves the registration API.
pub(super) enum Origin {
    Registry,
    KubeletSocket(Announcement),
    CsiEndpoint,
}

/// The work of one action.
pub(super) type Task = BoxFuture<'static, Ended>;

/// How a task has ended.
pub(super) enum Ended {
    With(Event),
    /// `GetInfo` has succeeded, and the handshake keeps its slot for `register`.
    WithSlot(Event, Slot),
    /// The task made or borrowed the handler's instance, which is to be kept for the next call.
    WithInstance(Event, Box<dyn AnyInstance>),
    /// It was cancelled, and the lifecycle expects no event.
    Cancelled,
    /// It needed the handler's instance and found none, which is a bug.
    WithoutInstance,
}

/// What the tasks of one generation work with.
pub(super) struct Resources {
    socket: Arc<SharedClient>,
    origin: Origin,
    /// Whether a handshake has been started before.
    has_tried: bool,
    slot: Option<Slot>,
    /// See [`ConnectionBudget::try_keep`].
    right_to_keep: Option<OwnedSemaphorePermit>,
    /// What the handler was last given.
    plugin: Option<Plugin>,
    /// The handler's instance. A task takes it for the length of each call to the handler.
    instance: Option<Box<dyn AnyInstance>>,
    /// Kept apart from `instance`, since monitoring goes on during a call to the handler.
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
            right_to_keep: None,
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
                (Ok(info), slot) => Ended::WithSlot(Event::GotInfo(Ok(info)), slot),
                (Err(error), _) => Ended::With(Event::GotInfo(Err(failure(error)))),
            }
        })
    }

    /// Keeps the slot of `GetInfo` for `register`.
    pub(super) fn keep_slot(&mut self, slot: Slot) {
        self.slot = Some(slot);
    }

    pub(super) fn free_unused_slot(&mut self) {
        if self.slot.take().is_some() {
            self.socket.disconnect();
        }
    }

    /// What the handler is to be given.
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
                Ok(instance) => Ended::WithInstance(Event::Registered(Ok(())), instance),
                Err(error) => Ended::With(Event::Registered(Err(failure(error)))),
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

    /// Lets go of the connections that are no longer needed.
    pub(super) fn tidy_after(&mut self, event: &Event, budget: &ConnectionBudget) {
        match event {
            Event::Registered(Err(_)) | Event::Deregistered => self.drop_connections(),
            Event::Notified(_) | Event::Probed(Ok(_)) => self.keep_or_close_connections(budget),
            Event::Probed(Err(_)) => self.right_to_keep = None,
            _ => {}
        }
    }

    /// A plugin that waits for its retry takes no descriptor.
    fn drop_connections(&mut self) {
        self.plugin = None;
        self.right_to_keep = None;
        self.socket.disconnect();
    }

    /// The host has finished its own calls to the plugin.
    fn keep_or_close_connections(&mut self, budget: &ConnectionBudget) {
        if self.plugin.is_none() || self.right_to_keep.is_some() {
            return;
        }
        self.right_to_keep = budget.try_keep();
        if self.right_to_keep.is_none() {
            self.monitor().disconnect_if_unused();
        }
    }

    pub(super) fn activate(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Ended::WithoutInstance));
        };
        if let Some(plugin) = &self.plugin {
            plugin.set_in_the_way(false);
        }
        Box::pin(async move {
            let result = instance.activate().await;
            Ended::WithInstance(Event::Activated(result.map_err(failure)), instance)
        })
    }

    pub(super) fn give_way(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.set_in_the_way(true);
        }
    }

    pub(super) fn stand_by(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.mark_outdated();
        }
    }

    pub(super) fn suspend(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Ended::WithoutInstance));
        };
        let socket = self.socket.clone();
        Box::pin(async move {
            if let Err(error) = instance.suspend().await {
                log_failure("suspend", socket.path(), &error);
            }
            Ended::WithInstance(Event::Suspended, instance)
        })
    }

    pub(super) fn deregister(&mut self, reason: Reason) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Ended::WithoutInstance));
        };
        self.monitored_endpoint = None;
        let socket = self.socket.clone();
        Box::pin(async move {
            if let Err(error) = instance.deregister(reason).await {
                log_failure("deregister", socket.path(), &error);
            }
            Ended::With(Event::Deregistered)
        })
    }

    pub(super) fn notify(&mut self, status: RegistrationStatus) -> Task {
        let done = Ended::With(Event::Notified(Ok(())));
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
            Ended::With(Event::Notified(result.map_err(failure)))
        })
    }

    pub(super) fn watch(&self, budget: ConnectionBudget, watches: EndpointWatches) -> Task {
        let monitor = self.monitor();
        self.cancellable(async move {
            match monitor.watch(&budget, &watches).await {
                Ok(()) => Ended::With(Event::Disconnected),
                Err(refusal) => Ended::With(Event::Revoked(failure(refusal))),
            }
        })
    }

    pub(super) fn probe(&self) -> Task {
        let monitor = self.monitor();
        self.cancellable(async move {
            let result = monitor.probe().await;
            Ended::With(Event::Probed(result.map_err(failure)))
        })
    }

    /// Cancels the tasks that are running. Later ones get a fresh token.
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

    fn cancellable(&self, work: impl Future<Output = Ended> + Send + 'static) -> Task {
        let cancel = self.cancel.clone();
        // Unboxed, it would take its room three times over, and a monitor lasts as long as its plugin.
        let work = Box::pin(work);
        Box::pin(async move {
            match cancel.run_until_cancelled(work).await {
                Some(ended) => ended,
                None => Ended::Cancelled,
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

/// Logs a panic or a hang in a call that is not repeated, and so does not show in the registry.
fn log_failure(call: &str, socket: &Path, error: &HandlerError) {
    if may_log("handlers") {
        tracing::warn!(path = ?socket, error = with_causes(error), "{call} failed");
    }
}
