//! Runs each action of the lifecycle state machine as a task, and returns its result as an event.
//!
//! This way, a hung plugin or handler blocks neither the event loop nor other plugins.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::endpoint_watch::EndpointWatches;
use super::handlers::Handlers;
use super::handshake_slots::HandshakeSlots;
use super::monitor::ConnectionBudget;
use super::socket_state::{Origin, SocketState, TaskOutcome};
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
    sockets: HashMap<Generation, Box<SocketState>>,
    /// If the last event was a successful `GetInfo`, the socket that replied. That socket holds a
    /// handshake slot until its `register` claims the slot.
    unclaimed_slot_holder: Option<Generation>,
    running: JoinSet<(Generation, TaskOutcome)>,
}

impl Tasks {
    pub(super) fn new(handlers: Handlers) -> Self {
        Self {
            handlers,
            budget: ConnectionBudget::for_this_process(),
            slots: HandshakeSlots::for_this_process(),
            endpoint_watches: EndpointWatches::default(),
            sockets: HashMap::new(),
            unclaimed_slot_holder: None,
            running: JoinSet::new(),
        }
    }

    /// Checks whether any endpoint was replaced without raising an inotify event.
    pub(super) fn recheck_endpoints(&self) {
        self.endpoint_watches.recheck_all();
    }

    /// Creates the state for a new socket, which its generation number `id` identifies.
    pub(super) fn add(&mut self, id: Generation, socket: Arc<SharedClient>, origin: Origin) {
        self.sockets
            .insert(id, Box::new(SocketState::new(socket, origin)));
    }

    pub(super) fn start(&mut self, id: Generation, action: Action) {
        let Some(state) = self.sockets.get_mut(&id) else {
            tracing::error!(generation = id, "internal error: no such socket");
            return;
        };
        let task = match action {
            Action::GetInfo => state.get_info(&self.slots),
            Action::Register { info, attempt } => {
                let plugin = state.new_plugin(id, attempt, info);
                state.register(self.handlers.register(plugin), &self.slots, attempt)
            }
            Action::Activate => state.activate(),
            Action::Suspend => state.suspend(),
            Action::Deregister(reason) => state.deregister(reason),
            Action::Notify(status) => state.notify(status),
            Action::Monitor => {
                state.start_monitoring(self.budget.clone(), self.endpoint_watches.clone())
            }
            Action::Probe => state.probe(),
            Action::RequestYield => {
                state.request_yield();
                return;
            }
            Action::StandBy => {
                state.mark_standby();
                return;
            }
            Action::Cancel => {
                state.cancel();
                return;
            }
            Action::Forget => {
                self.sockets.remove(&id);
                return;
            }
        };
        self.running.spawn(async move { (id, task.await) });
    }

    /// Waits for an action to finish, or returns `None` if no action is running.
    ///
    /// This is cancel safe: dropping the future loses no event.
    pub(super) async fn next_event(&mut self) -> Option<(Generation, Event)> {
        self.free_unclaimed_slot();
        loop {
            let (id, outcome) = match self.running.join_next().await? {
                Ok(output) => output,
                Err(error) => {
                    tracing::error!("a task of the host failed: {error}");
                    continue;
                }
            };
            // A call to a plugin can finish after `Action::Forget` has removed the socket's state.
            let Some(state) = self.sockets.get_mut(&id) else {
                continue;
            };
            match outcome {
                TaskOutcome::Event(event) => {
                    state.release_connections_after(&event, &self.budget);
                    return Some((id, event));
                }
                TaskOutcome::EventWithSlot(event, slot) => {
                    state.keep_slot(slot);
                    self.unclaimed_slot_holder = Some(id);
                    return Some((id, event));
                }
                TaskOutcome::EventWithInstance(event, instance) => {
                    state.keep_instance(instance);
                    return Some((id, event));
                }
                TaskOutcome::Cancelled => {}
                TaskOutcome::MissingInstance => {
                    tracing::error!(generation = id, "internal error: no instance to call");
                }
            }
        }
    }

    /// Frees the handshake slot of a socket whose `register` did not start right after `GetInfo`.
    /// That socket is queued behind other instances of its name, possibly for a long time, and
    /// should hold neither a slot nor a file descriptor meanwhile.
    fn free_unclaimed_slot(&mut self) {
        if let Some(id) = self.unclaimed_slot_holder.take()
            && let Some(state) = self.sockets.get_mut(&id)
        {
            state.free_unused_slot();
        }
    }
}
