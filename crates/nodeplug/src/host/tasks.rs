//! Carries out each action of the lifecycle as a task, and gives back the event in which it ends.
//!
//! So a plugin or a handler that hangs holds up neither the event loop nor another plugin.

use std::collections::HashMap;
use std::future::ready;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use nodeplug_wire::text::with_causes;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::erased::{AnyInstance, Call};
use super::handlers::Handlers;
use super::kubelet_socket::Announcement;
use super::monitor::{DescriptorBudget, Monitor};
use super::{guard, handshake};
use crate::lifecycle::{Action, Event, Failure};
use crate::model::{Generation, HandlerError, Reason, RegistrationStatus};
use crate::plugin::{Plugin, SharedClient};

/// The actions in flight, and all that they need. Dropping it aborts them.
pub(super) struct Tasks {
    handlers: Handlers,
    budget: DescriptorBudget,
    resources: HashMap<Generation, Resources>,
    running: JoinSet<(Generation, Ended)>,
}

/// The work of one action.
type Task = BoxFuture<'static, Ended>;

/// How a task has ended.
enum Ended {
    With(Event),
    /// The task made or borrowed the handler's instance, which is to be kept for the next call.
    WithInstance(Event, Box<dyn AnyInstance>),
    /// It was cancelled, and the lifecycle expects no event.
    Cancelled,
    /// It needed the handler's instance and found none, which is a bug.
    WithoutInstance,
}

impl Tasks {
    pub(super) fn new(handlers: Handlers) -> Self {
        Self {
            handlers,
            budget: DescriptorBudget::for_this_process(),
            resources: HashMap::new(),
            running: JoinSet::new(),
        }
    }

    /// Gets ready for the actions of a new generation.
    pub(super) fn add(
        &mut self,
        id: Generation,
        socket: Arc<SharedClient>,
        announcement: Option<Announcement>,
    ) {
        let resources = Resources {
            socket,
            announcement,
            instance: None,
            monitored_endpoint: None,
            cancel: CancellationToken::new(),
        };
        self.resources.insert(id, resources);
    }

    pub(super) fn start(&mut self, id: Generation, action: Action) {
        let Some(resources) = self.resources.get_mut(&id) else {
            tracing::error!(generation = id, "a bug in the host: no such socket");
            return;
        };
        let task = match action {
            Action::GetInfo => resources.get_info(),
            Action::Register { info, attempt } => {
                let plugin = Plugin::new(id, attempt, info, resources.socket.clone());
                resources.register(self.handlers.register(plugin))
            }
            Action::Activate => resources.activate(),
            Action::Suspend => resources.suspend(),
            Action::Deregister(reason) => resources.deregister(reason),
            Action::Notify(status) => resources.notify(status),
            Action::Monitor => resources.watch(self.budget.clone()),
            Action::Probe => resources.probe(),
            Action::Cancel => {
                resources.cancel();
                return;
            }
            Action::Forget => {
                self.resources.remove(&id);
                return;
            }
        };
        self.running.spawn(async move { (id, task.await) });
    }

    /// Waits for an action to end, or returns `None` if none is in flight.
    ///
    /// Dropping the future loses no event.
    pub(super) async fn next_event(&mut self) -> Option<(Generation, Event)> {
        loop {
            let (id, ended) = match self.running.join_next().await? {
                Ok(output) => output,
                Err(error) => {
                    tracing::error!("a task of the host failed: {error}");
                    continue;
                }
            };
            // A call to a plugin can end after its generation has been forgotten.
            let Some(resources) = self.resources.get_mut(&id) else {
                continue;
            };
            match ended {
                Ended::With(event) => return Some((id, event)),
                Ended::WithInstance(event, instance) => {
                    resources.monitored_endpoint = instance.monitored_endpoint();
                    resources.instance = Some(instance);
                    return Some((id, event));
                }
                Ended::Cancelled => {}
                Ended::WithoutInstance => {
                    tracing::error!(generation = id, "a bug in the host: no instance to call");
                }
            }
        }
    }
}

/// What the tasks of one generation work with.
struct Resources {
    socket: Arc<SharedClient>,
    /// Set for a plugin that came through `kubelet.sock`, and so serves no registration API.
    announcement: Option<Announcement>,
    /// The handler's instance. A task takes it for the length of each call to the handler.
    instance: Option<Box<dyn AnyInstance>>,
    /// Kept apart from `instance`, since monitoring goes on during a call to the handler.
    monitored_endpoint: Option<Plugin>,
    cancel: CancellationToken,
}

impl Resources {
    fn get_info(&self) -> Task {
        if let Some(announcement) = &self.announcement {
            let event = Event::GotInfo(Ok(announcement.info().clone()));
            return Box::pin(ready(Ended::With(event)));
        }
        let socket = self.socket.clone();
        self.cancellable(async move {
            let result = handshake::get_info(&socket).await;
            Event::GotInfo(result.map_err(failure))
        })
    }

    fn register(&self, registration: Call<'static, Box<dyn AnyInstance>>) -> Task {
        let cancel = self.cancel.clone();
        Box::pin(async move {
            match guard::until_cancelled(cancel, registration).await {
                Ok(instance) => Ended::WithInstance(Event::Registered(Ok(())), instance),
                Err(error) => Ended::With(Event::Registered(Err(failure(error)))),
            }
        })
    }

    fn activate(&mut self) -> Task {
        let Some(instance) = self.instance.take() else {
            return Box::pin(ready(Ended::WithoutInstance));
        };
        Box::pin(async move {
            let result = instance.activate().await;
            Ended::WithInstance(Event::Activated(result.map_err(failure)), instance)
        })
    }

    fn suspend(&mut self) -> Task {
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

    fn deregister(&mut self, reason: Reason) -> Task {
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

    fn notify(&mut self, status: RegistrationStatus) -> Task {
        if let Some(announcement) = &mut self.announcement {
            announcement.answer(status);
            return Box::pin(ready(Ended::With(Event::Notified(Ok(())))));
        }
        let socket = self.socket.clone();
        Box::pin(async move {
            let result = handshake::notify(&socket, status).await;
            Ended::With(Event::Notified(result.map_err(failure)))
        })
    }

    fn watch(&self, budget: DescriptorBudget) -> Task {
        let monitor = self.monitor();
        self.cancellable(async move {
            match monitor.watch(&budget).await {
                Ok(()) => Event::Disconnected,
                Err(refusal) => Event::Revoked(failure(refusal)),
            }
        })
    }

    fn probe(&self) -> Task {
        let monitor = self.monitor();
        self.cancellable(async move {
            let result = monitor.probe().await;
            Event::Probed(result.map_err(failure))
        })
    }

    /// Cancels the tasks that are running. Later ones get a fresh token.
    fn cancel(&mut self) {
        self.cancel.cancel();
        self.cancel = CancellationToken::new();
    }

    fn monitor(&self) -> Monitor {
        Monitor {
            socket: self.socket.clone(),
            endpoint: self.monitored_endpoint.clone(),
        }
    }

    fn cancellable(&self, work: impl Future<Output = Event> + Send + 'static) -> Task {
        let cancel = self.cancel.clone();
        Box::pin(async move {
            match cancel.run_until_cancelled(work).await {
                Some(event) => Ended::With(event),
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
    tracing::warn!(path = ?socket, error = with_causes(error), "{call} failed");
}
