//! The task that drives the plan (the publisher's state machine). The task passes inputs to the
//! plan and performs the plan's actions. It makes no decisions.

use std::collections::{BTreeSet, HashMap};
use std::future::pending;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use nodeplug::{Registry, State, csi};
use tokio::sync::{mpsc, oneshot};

use super::api::Api;
use super::input::Input;
use crate::publish::error::Error;
use crate::publish::health::Health;
use crate::publish::plan::{
    Action, Answer, ApiError, Plan, Proposal, ProposalId, Reply, Request, Settings,
};
use nodeplug_util::clock::{now, sleep_until};

pub(super) struct Task {
    plan: Plan,
    api: Api,
    registry: Registry,
    health: Health,
    /// The request in flight. If there is none, this future never completes.
    request_in_flight: Fuse<BoxFuture<'static, Result<Reply, ApiError>>>,
    /// The reply channel of each unanswered proposal. A proposal is a driver's request to be
    /// published.
    answer_senders: HashMap<ProposalId, oneshot::Sender<Answer>>,
    next_proposal_id: ProposalId,
}

impl Task {
    pub(super) fn new(settings: Settings, api: Api, registry: Registry, health: Health) -> Self {
        Self {
            plan: Plan::new(settings, fastrand::Rng::new(), now()),
            api,
            registry,
            health,
            request_in_flight: Fuse::terminated(),
            answer_senders: HashMap::new(),
            next_proposal_id: 0,
        }
    }

    pub(super) async fn run(mut self, mut inputs: mpsc::Receiver<Input>) -> Error {
        let mut host_synced = false;
        loop {
            // Update the status before answering proposals, so that the publisher is already ready
            // when a driver is reported as registered.
            self.health.update(self.plan.status());
            while let Some(action) = self.plan.poll_action() {
                if let Err(error) = self.perform(action) {
                    return error;
                }
            }

            tokio::select! {
                Some(input) = inputs.recv() => self.handle_input(input),
                reply = &mut self.request_in_flight => self.plan.handle_reply(reply, now()),
                () = self.registry.synced(), if !host_synced => {
                    host_synced = true;
                    self.plan.handle_host_synced();
                }
                () = wait_until_batch_is_complete(&self.registry, self.plan.batch_size()) => {
                    self.plan.handle_batch_complete(now());
                }
                () = sleep_until(self.plan.next_deadline()) => self.plan.handle_time(now()),
            }
        }
    }

    fn handle_input(&mut self, input: Input) {
        let now = now();
        match input {
            // The host has stopped waiting for this proposal, perhaps before the publisher started.
            Input::Proposal { answer, .. } if answer.is_closed() => {}
            Input::Proposal {
                name,
                entry,
                answer,
            } => {
                let id = self.next_proposal_id;
                self.next_proposal_id += 1;
                self.answer_senders.insert(id, answer);
                self.plan.handle_proposal(Proposal { id, name, entry }, now);
            }
            Input::Withdrawal { name } => self.plan.handle_withdrawal(&name, now),
            Input::VolumeLimit { name, limit } => self.plan.handle_volume_limit(&name, limit, now),
            Input::DeviceCounts(counts) => self.plan.handle_device_counts(counts, now),
            Input::WatchEvent { object, version } => {
                self.plan.handle_watch_event(object, version, now);
            }
        }
    }

    /// Performs one action. An error stops the publisher.
    fn perform(&mut self, action: Action) -> Result<(), Error> {
        match action {
            Action::Send(request) => {
                let reply = send(request, self.api.clone(), self.registry.clone());
                self.request_in_flight = reply.boxed().fuse();
            }
            Action::Answer(id, answer) => {
                if let Some(sender) = self.answer_senders.remove(&id) {
                    // The receiver is gone if the host has stopped, or has stopped waiting.
                    let _ = sender.send(answer);
                }
            }
            Action::Warn(text) => tracing::warn!("{text}"),
            Action::YieldToKubelet { seconds_left } => {
                let node = self.api.node_name().to_owned();
                return Err(Error::LiveKubelet { node, seconds_left });
            }
        }
        Ok(())
    }
}

async fn send(request: Request, api: Api, registry: Registry) -> Result<Reply, ApiError> {
    let reply = match request {
        Request::ReadLease => Reply::Lease {
            seconds_left: api.lease_seconds_left().await?,
        },
        Request::ReadObjects => {
            let (node, csinode) = api.get_objects().await?;
            Reply::Objects {
                node,
                csinode,
                expected_drivers: expected_drivers(&registry),
            }
        }
        Request::PatchNode(patch, mode) => Reply::Written(api.patch_node(&patch, mode).await?),
        Request::PutCsiNode(csinode, mode) => {
            Reply::Written(api.put_csinode(&csinode, mode).await?)
        }
    };
    Ok(reply)
}

/// Returns the CSI drivers that have a socket and may still register.
fn expected_drivers(registry: &Registry) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for plugin in registry.snapshot().plugins() {
        if plugin.kind() == Some(csi::PLUGIN_TYPE)
            && matches!(plugin.state(), State::Pending | State::Unreachable)
            && let Some(name) = plugin.name()
        {
            names.insert(name.to_owned());
        }
    }
    names
}

/// Waits until every driver whose handshake is in progress has added its proposal to the batch,
/// which is the set of proposals that the plan will write together.
///
/// A driver that is waiting for the answer to its proposal is still in its handshake. So once there
/// are no more handshakes than waiting proposals, no other driver is about to propose.
async fn wait_until_batch_is_complete(registry: &Registry, batch_size: Option<usize>) {
    match batch_size {
        Some(size) => registry.handshakes_at_most(size).await,
        None => pending().await,
    }
}
