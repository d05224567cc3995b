//! Carries out each action of the lifecycle as a task, and gives back the event in which it ends.
//!
//! So a plugin or a handler that hangs holds up neither the event loop nor another plugin.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::endpoint_watch::EndpointWatches;
use super::handlers::Handlers;
use super::handshake_slots::HandshakeSlots;
use super::monitor::ConnectionBudget;
use super::resources::{Ended, Origin, Resources};
use crate::lifecycle::{Action, Event};
use crate::model::Generation;
use crate::plugin::SharedClient;

/// The actions in flight, and all that they need. Dropping it aborts them.
pub(super) struct Tasks {
    handlers: Handlers,
    budget: ConnectionBudget,
    slots: HandshakeSlots,
    endpoint_watches: EndpointWatches,
    /// A map keeps its room when entries leave, so they are boxed.
    resources: HashMap<Generation, Box<Resources>>,
    /// The generation that answered `GetInfo` in the last event.
    last_answered: Option<Generation>,
    running: JoinSet<(Generation, Ended)>,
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

    /// Checks that no endpoint has been replaced unnoticed.
    pub(super) fn look_at_endpoints(&self) {
        self.endpoint_watches.look_again();
    }

    /// Gets ready for the actions of a new generation.
    pub(super) fn add(&mut self, id: Generation, socket: Arc<SharedClient>, origin: Origin) {
        self.resources
            .insert(id, Box::new(Resources::new(socket, origin)));
    }

    pub(super) fn start(&mut self, id: Generation, action: Action) {
        let Some(resources) = self.resources.get_mut(&id) else {
            tracing::error!(generation = id, "a bug in the host: no such socket");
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
            Action::GiveWay => {
                resources.give_way();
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

    /// Waits for an action to end, or returns `None` if none is in flight.
    ///
    /// Dropping the future loses no event.
    pub(super) async fn next_event(&mut self) -> Option<(Generation, Event)> {
        self.free_slot_of_queued();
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
                Ended::With(event) => {
                    resources.tidy_after(&event, &self.budget);
                    return Some((id, event));
                }
                Ended::WithSlot(event, slot) => {
                    resources.keep_slot(slot);
                    self.last_answered = Some(id);
                    return Some((id, event));
                }
                Ended::WithInstance(event, instance) => {
                    resources.keep_instance(instance);
                    return Some((id, event));
                }
                Ended::Cancelled => {}
                Ended::WithoutInstance => {
                    tracing::error!(generation = id, "a bug in the host: no instance to call");
                }
            }
        }
    }

    /// A socket whose `register` has not started at once waits for others of its name, perhaps for
    /// long. It then holds neither a slot nor a descriptor.
    fn free_slot_of_queued(&mut self) {
        if let Some(id) = self.last_answered.take()
            && let Some(resources) = self.resources.get_mut(&id)
        {
            resources.free_unused_slot();
        }
    }
}
