//! Runs each lifecycle action as a task, and returns its result as an event.
//!
//! This way, a hung plugin or handler blocks neither the event loop nor other plugins.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::endpoint_watch::EndpointWatches;
use super::handlers::Handlers;
use super::handshake_slots::HandshakeSlots;
use super::monitor::ConnectionBudget;
use super::resources::{Origin, Outcome, Resources};
use crate::lifecycle::{Action, Event};
use crate::model::Generation;
use crate::plugin::SharedClient;

/// The running actions and the state that they need. Dropping this value aborts the actions.
pub(super) struct Tasks {
    handlers: Handlers,
    budget: ConnectionBudget,
    slots: HandshakeSlots,
    endpoint_watches: EndpointWatches,
    /// The values are boxed, because a `HashMap` keeps its capacity when entries are removed.
    resources: HashMap<Generation, Box<Resources>>,
    /// The generation that replied, if the last event was a successful `GetInfo`.
    last_answered: Option<Generation>,
    running: JoinSet<(Generation, Outcome)>,
}

impl Tasks {
    pub(super) fn new(handlers: Handlers) -> Self {
        Self {
            handlers,
            budget: ConnectionBudget::for_this_process(),
            slots: HandshakeSlots::for_this_process(),
            endpoint_watches: EndpointWatches::default(),
            resources: HashMap::new(),
            last_answered: None,
            running: JoinSet::new(),
        }
    }

    /// Checks whether any endpoint was replaced without raising an inotify event.
    pub(super) fn recheck_endpoints(&self) {
        self.endpoint_watches.recheck_all();
    }

    /// Creates the state for a new generation.
    pub(super) fn add(&mut self, id: Generation, socket: Arc<SharedClient>, origin: Origin) {
        self.resources
            .insert(id, Box::new(Resources::new(socket, origin)));
    }

    pub(super) fn start(&mut self, id: Generation, action: Action) {
        let Some(resources) = self.resources.get_mut(&id) else {
            tracing::error!(generation = id, "internal error: no such socket");
            return;
        };
        let task = match action {
            Action::GetInfo => resources.get_info(&self.slots),
            Action::Register { info, attempt } => {
                let plugin = resources.new_plugin(id, attempt, info);
                resources.register(self.handlers.register(plugin), &self.slots, attempt)
            }
            Action::Activate => resources.activate(),
            Action::Suspend => resources.suspend(),
            Action::Deregister(reason) => resources.deregister(reason),
            Action::Notify(status) => resources.notify(status),
            Action::Monitor => resources.watch(self.budget.clone(), self.endpoint_watches.clone()),
            Action::Probe => resources.probe(),
            Action::RequestYield => {
                resources.request_yield();
                return;
            }
            Action::StandBy => {
                resources.stand_by();
                return;
            }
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

    /// Waits for an action to finish, or returns `None` if no action is running.
    ///
    /// This is cancel safe: dropping the future loses no event.
    pub(super) async fn next_event(&mut self) -> Option<(Generation, Event)> {
        self.free_slot_of_queued();
        loop {
            let (id, outcome) = match self.running.join_next().await? {
                Ok(output) => output,
                Err(error) => {
                    tracing::error!("a task of the host failed: {error}");
                    continue;
                }
            };
            // A call to a plugin can finish after its generation has been forgotten.
            let Some(resources) = self.resources.get_mut(&id) else {
                continue;
            };
            match outcome {
                Outcome::With(event) => {
                    resources.release_connections_after(&event, &self.budget);
                    return Some((id, event));
                }
                Outcome::WithSlot(event, slot) => {
                    resources.keep_slot(slot);
                    self.last_answered = Some(id);
                    return Some((id, event));
                }
                Outcome::WithInstance(event, instance) => {
                    resources.keep_instance(instance);
                    return Some((id, event));
                }
                Outcome::Cancelled => {}
                Outcome::MissingInstance => {
                    tracing::error!(generation = id, "internal error: no instance to call");
                }
            }
        }
    }

    /// Frees the handshake slot of a socket whose `register` did not start right after `GetInfo`.
    /// That socket is queued behind other instances of its name, possibly for a long time, and
    /// should hold neither a slot nor a file descriptor meanwhile.
    fn free_slot_of_queued(&mut self) {
        if let Some(id) = self.last_answered.take()
            && let Some(resources) = self.resources.get_mut(&id)
        {
            resources.free_unused_slot();
        }
    }
}
